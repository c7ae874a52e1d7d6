# The paper's order: a short instruction, the audio, the features, then the question. The text is not the paper's.

system: You are a helpful assistant.
user: "Listen to this recording: {audio}\n{grounding}Is the speech real or fake? Put your answer in <answer> tags."

full: "Acoustic features: {features}.\n"
compact: "Unusual: {features}\n"

separator: ", "
full_item: "{name}: {value}"
compact_high: "high {name}"
compact_low: "low {name}"
compact_nothing: nothing

names: {}
