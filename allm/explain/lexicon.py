"""The English words that verification recognizes as claims."""

WORDS_BY_CLAIM = {
    "real": "real genuine genuinely authentic human natural naturally bonafide bona legitimate",
    "fake": """fake faked fakes deepfake spoof spoofed synthetic synthetically synthesised synthesized synthesis
        artificial artificially generated cloned clone ai tts unnatural unnaturally""",
    "above": "above high higher highest greater larger bigger stronger longer faster exceeds exceed exceeding elevated",
    "below": "below low lower lowest less smaller weaker shorter slower fewer reduced beneath",
    "within": "within inside normal ordinary",
    "compared": "outside beyond over under more equal equals same abnormal abnormally",
    "number": """zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen
        seventeen eighteen nineteen twenty thirty forty fifty sixty seventy eighty ninety hundred hundreds thousand
        thousands million dozen half third quarter twice double triple percent""",
    "not": """no not never none nothing neither nor without cannot hardly barely unlikely unlike lacks lack lacking
        doubt""",
}
CLAIMS_BY_WORD = {word: claim for claim, words in WORDS_BY_CLAIM.items() for word in words.split()}
