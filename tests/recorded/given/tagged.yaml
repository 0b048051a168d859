config:
  dtype: !!python/object/apply:torch.dtype [bfloat16]
  window: !!python/tuple [1, 0]
  rotary_interleaved: true
