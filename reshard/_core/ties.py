"""The names that models give to the two uses of a tied weight."""

import re

EMBEDDING = re.compile(r"embed|wte|shared|tok_emb")
HEAD = re.compile(r"(^|\.)(lm_head|head|output|output_layer|embed_out|decoder)\.weight$")
