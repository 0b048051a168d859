"""The names that models give to the two uses of a tied weight."""

from reshard._core.deferring import Regex

EMBEDDING = Regex(r"embed|wte|shared|tok_emb")
HEAD = Regex(r"(^|\.)(lm_head|head|output|output_layer|embed_out|decoder)\.weight$")
