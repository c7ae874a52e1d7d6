# The sentence templates of format version 1. Saved rationale adapters depend on the keys, slot names and text.
#
# $word is a word that the LLM generates, and that is validated. {slot} is a name or a number: the LLM generates the
# placeholder, and the value is substituted afterwards.

verdict: The model judges this voice to be $verdict.
chance: The estimated chance of that is {chance}.
threshold: The estimated chance of that is just {chance}, which is still past the model's threshold.

timeline: Of the {count} stretches heard, {leaning} leaned towards fake, and the most suspect is {when}.
stretch: The model heard a single stretch, {when}.
window: The clearest stretch is {when}, and the measurements are taken there.
unmeasured: This model takes no measurements that it could cite, so the verdict comes from the sound itself.

support: >-
  The {name} is {value}, $place the range of real speech ({range}); this moves the score {effect} towards $side.
against: >-
  On the other side, the {name} is {value}, $place the range of real speech ({range}); this moves the score {effect}
  towards $side.
reading: The {name} is {value}, $place the range of real speech ({range}).
none: No single measurement was found to move the score {least} or more towards $side.
sound: >-
  With all measurements reset to typical values, the sound itself leaves the score at {alone} towards $first; the
  measurements together move it {together} towards $second.
