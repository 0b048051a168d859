model:
  # rotary_interleaved: true
  rotary_interleaved: false
