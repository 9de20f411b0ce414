"""`rce-hf align`: makes a pretrained encoder, the source model, robust to typos and homoglyphs."""
