# Copy this file, edit it, and train with --prompt FILE. Omitted keys keep the values below.
#
# The acoustic features precede the audio: with a frozen LLM, text before the audio needs no backward pass.
# The prefix before {grounding} is identical for every clip, and is computed once per batch.

system: You tell real speech from fake.
user: "Real or fake? Reply <answer>real</answer> or <answer>fake</answer>.\n{grounding}{audio}"

# The templates that replace {grounding}. With --grounding none it is replaced by the empty string.
full: "Acoustic features: {features}.\n"
compact: "Unusual: {features}\n"

# The templates that {features} is built from.
separator: ", "
full_item: "{name}: {value}"
compact_high: "high {name}"
compact_low: "low {name}"
compact_nothing: nothing

# Overrides for the feature names in features.yaml, as `openSMILE name: [full, compact]`.
names: {}
