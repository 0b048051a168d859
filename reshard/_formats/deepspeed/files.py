"""The names of DeepSpeed's files."""

WHOLE_STATES = "mp_rank_00_model_states.pt"
MODEL_STATES = r"(zero_pp_rank_\d+_|layer_\d+_expert_\d+_|expert_\d+_)?mp_rank_\d+_model_states\.pt"
OPTIM_STATES = r"(bf16_|fp16_)?zero_pp_rank_\d+_mp_rank_\d+_optim_states\.pt"
EXPERT_OPTIM_STATES = r"expp_rank_\d+_mp_rank_\d+_optim_states\.pt"
LAYER_FILES = r"layer_(\d{1,9})(?:-model_(\d{1,5}))?-model_states\.pt"
MARKER, GLOBAL_STATE, MASTER_SLOT = "latest_universal", "zero/optimizer_state.pt", "fp32"
SLOT_FILES = r"(?!\.)\w+\.pt"
