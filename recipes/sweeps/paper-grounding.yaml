# The paper's second experiment: with and without openSMILE features in the prompt, and its two controls.
settings: {config: paper}
cells:
  Whisper, no LLM: {llm: none}
  Whisper, frozen LLM: {grounding: none, llm_mode: frozen}
  Whisper, LoRA: {grounding: none, init_from: "Whisper, frozen LLM"}
  Whisper, frozen LLM, openSMILE: {llm_mode: frozen}
  Whisper, LoRA, openSMILE: {init_from: "Whisper, frozen LLM, openSMILE"}
  XLS-R, frozen LLM: {encoder: facebook/wav2vec2-xls-r-300m, grounding: none, llm_mode: frozen}
  XLS-R, LoRA: {grounding: none, init_from: "XLS-R, frozen LLM"}
  XLS-R, frozen LLM, openSMILE: {encoder: facebook/wav2vec2-xls-r-300m, llm_mode: frozen}
  XLS-R, LoRA, openSMILE: {init_from: "XLS-R, frozen LLM, openSMILE"}
  Omni, LoRA: {llm: Qwen/Qwen2.5-Omni-3B, encoder_mode: frozen, grounding: none}
  Omni, LoRA, openSMILE: {llm: Qwen/Qwen2.5-Omni-3B, encoder_mode: frozen}
