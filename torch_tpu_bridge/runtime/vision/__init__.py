"""The vision encoder: turns pixels into the embeddings of image tokens, with the code of the model itself."""
