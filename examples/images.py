"""Ask about an image.

python examples/images.py
"""

from PIL import Image, ImageDraw

import torch_tpu_bridge as ttb

image = Image.new("RGB", (400, 100), "white")
ImageDraw.Draw(image).ellipse((160, 10, 240, 90), "blue")
question = [{"type": "image", "image": image}, {"type": "text", "text": "What colour is the circle?"}]
model = ttb.load("HuggingFaceTB/SmolVLM-256M-Instruct", max_model_len=2048)
print(model.chat([{"role": "user", "content": question}], max_new_tokens=8)[0].text)
