# A linear head on frozen Whisper layers, with and without padding the input to 30 s.
settings:
  config: cpu
  llm: none
  encoder: openai/whisper-tiny
  encoder_layers: 2
  artefacts: false
  prototypes: 0
  augment: none
  num_train_epochs: 5
grid:
  pad_whisper: [false, true]
