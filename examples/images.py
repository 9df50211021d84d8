"""Ask about a picture.

python examples/images.py
"""

from PIL import Image, ImageDraw

import torch_tpu_bridge as ttb

picture = Image.new("RGB", (400, 100), "white")
ImageDraw.Draw(picture).ellipse((160, 10, 240, 90), "blue")
question = [{"type": "image", "image": picture}, {"type": "text", "text": "What colour is the circle?"}]
model = ttb.load("HuggingFaceTB/SmolVLM-256M-Instruct", max_model_len=2048)
print(model.chat([{"role": "user", "content": question}], max_new_tokens=8)[0].text)
