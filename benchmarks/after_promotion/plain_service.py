"""The baseline: FastAPI over transformers in fp32, and an exact scan. Takes MODEL VECTORS PORT."""

import sys
from typing import Any

import numpy as np
import torch
import uvicorn
from fastapi import FastAPI
from transformers import AutoModel, AutoTokenizer

app = FastAPI()
model, tokenizer = (kind.from_pretrained(sys.argv[1]) for kind in (AutoModel, AutoTokenizer))
vectors = np.load(sys.argv[2])


@app.get("/readyz")
def readyz() -> None:
    pass


@app.post("/search")
@torch.no_grad()
def search(body: dict[str, Any]) -> dict[str, Any]:
    tokens = tokenizer([body["text"]], padding="max_length", max_length=64, return_tensors="pt")
    scores = vectors @ model.get_text_features(**tokens).pooler_output[0].numpy()
    best = np.argpartition(scores, -10)[-10:]
    return {"results": [{"id": int(row), "score": float(scores[row])} for row in best]}


uvicorn.run(app, port=int(sys.argv[3]), log_level="error")
