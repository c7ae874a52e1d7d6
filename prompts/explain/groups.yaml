# The groups to which a score is attributed. A feature belongs to the first group whose pattern matches the start of its
# key. `description` is the group's name in rationales, for a reader without a background in acoustics.
vocoder_tones:
  description: the pattern of faint background tones
  pattern: (loud_|quiet_)?(comb|tone|spikes)|flicker
phase:
  description: the fine timing of the sound waves
  pattern: phase|pulse|residual
voice_quality:
  description: the clarity of the voice
  pattern: harmonics|gaps|pitch_clarity|jitter|shimmer|HNR|logRel
prosody:
  description: the melody and rhythm of the speech
  pattern: F0|loudness|Voiced|Mean|Stddev|equivalentSoundLevel
texture:
  description: the texture of the sound
  pattern: .
# The encoder's output. It has no named features.
embedding:
  description: the overall character of the voice
