"""What a question's own words show: that it is about a whole document, or that it leans on the one before."""

import re

_WHOLE = re.compile(
    r"summari[sz]|\bsum (it |this |them )?up|\btl;?dr\b|\bgist\b|in a nutshell"
    r"|(^\W*|please |\b(an?|me the|quick|short|brief|detailed|full) )(summary|overview|outline|recap)"
    r"|\b(main|key|important) (points?|ideas?|takeaways?|findings|themes?|topics?)"
    r"|\b(whole|entire) (document|file|text|thing|book|report|pdf)|\bwhat('s|’s| is| are) "
    r"(this|these|it|they)( \w+)? (all )?about"
    r"|^\W*what('s|’s| is| are) (in )?(this|these)( (document|file|pdf)s?)?\W*$"
    # German, French, Spanish and Portuguese, Italian, Dutch, Polish, the Nordic languages and Turkish.
    r"|zusammen(zu)?fass|\bfass.*zusammen|worum geht|überblick"
    r"|(?<!my )\brésum|\bresum(en|ir|o|a)\b|^\W*resume"
    r"|de quoi (parle|s'agit)"
    r"|de qué (se )?trata|riass[uo]|samenvat|\bvat .*samen|stre[sś][zćc]|podsum|sammanfatt|opp?summer|özet"
    # Russian and Ukrainian, Chinese, Japanese, Korean, Arabic, Hebrew and Hindi.
    r"|кратк|резюм|переска[жз]|суммир|о ч[её]м (эт|док|файл|текст)|підсум"
    r"|总结|總結|摘要|概括|概述|要約|まとめ|요약"
    r"|لخص|تلخيص|סכם|סיכום|सारांश",
    re.IGNORECASE,
)
_LEANING = re.compile(
    r"^\W*(and|but|or|so|then|why|what about|how about|und|aber|et|mais|y|pero|e|ma|en|а|и|но|почему)\b"
    r"|\b(it|its|that|this|they|them|their|those|these|he|she|him|his|her|there|then|one)\b"
    r"|\b(das|dies\w*|davon|dafür|dort|ihn|ihm|cela|ça|eso|esto|ello|dat|это|этот|он|она|они|его|её|их|там)\b"
    r"|[那它这這呢]|それ|その|그것|그거|그럼",
    re.IGNORECASE,
)
_SEVERAL = re.compile(
    r"\b(both|all|these|each|them|two|three|(document|file|pdf|attachment)s|beide\w*|alle|deux|tous|ambos|todos"
    r"|entrambi|tutti|оба|обе|все)\b|两|兩|所有|这些|両方|모두",
    re.IGNORECASE,
)
_SHORT_CHARACTERS = 12


def is_about_the_whole(question: str) -> bool:
    """A file that is sent with no question is taken to be for a summary."""
    return not question.strip() or bool(_WHOLE.search(question))


def is_about_several(question: str) -> bool:
    return bool(_SEVERAL.search(question))


def leans_on_the_last(question: str) -> bool:
    """Whether it may mean little alone, as "And when does it end?" does."""
    return len(question.strip()) < _SHORT_CHARACTERS or bool(_LEANING.search(question))
