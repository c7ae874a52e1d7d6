# The statements of a rationale: the chat adapter's training targets, and the replacements for generated sentences that
# fail verification. A generated sentence is verified against the claims of these, so trained adapters depend on them.
verdict: The model judges this voice to be {verdict}, with a probability of {probability}.
uncalibrated_verdict: The model judges this voice to be {verdict}, but it is not calibrated to give a probability.
main_reason: The main reason is {group}, which points to {voice}.
main_effect: This moves the score {effect} towards {direction}.
further_reason: Another reason is {group}, which moves the score {effect} towards {direction}.
no_reason: The model found too few signs of {opposite_voice}.
objection: Against this, {group} moves the score {effect} towards {direction}.
no_objection: Nothing that the model measured speaks against this.
value: The {name} is {value}, {comparison} the range of real speech ({range}).
suspect_part: The most suspect part is from {time_range}.
window_count: Windows that lean towards fake make up {fake_count} of {count}.
generator: Among the generators in the training data, it sounds most like {generator}.
no_generator: The model cannot name a generator for this recording.
voices: {fake: a computer-made voice, real: a human voice}
