model:
  _target_: megatron.bridge.models.GPTModelProvider
  rotary_interleaved: true
  qk_l2_norm: false
