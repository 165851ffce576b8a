"""Sets a form's answers among the page's words, where a reader sees them: beside or under their labels."""

from dataclasses import dataclass

from hearthd.documents.pdf_annotations import Answer
from hearthd.documents.pdf_tables import Box


@dataclass
class Word:
    box: Box
    first: int = -1  # Its characters' indices on the page. An answer has none.
    last: int = -1
    line_break: bool = False  # PDFium has put a line break before the word.


def place(answers: list[Answer], lines: list[list[Word]]) -> list[str]:
    """Adds the answers to the lines. Returns those with no words near them, by their fields' names."""
    apart = []
    for answer in sorted(answers, key=lambda each: (-round(each.box.top), each.box.left)):
        field = answer.box
        words = [(number, word.box) for number, line in enumerate(lines) for word in line]
        level = [pair for pair in words if pair[1].is_level_with(field)]
        above = [pair for pair in words if _is_just_above(pair[1], field)]
        if above and not answer.is_tick:
            # Words to the right of a field that has a label above belong to the next field.
            level = [pair for pair in level if pair[1].left < field.left]
        if level:
            number, label = min(level, key=lambda pair: pair[1].gap_to(field))
            _insert(lines[number], field._replace(bottom=label.bottom, top=label.top))
        elif above:
            number, label = min(above, key=lambda pair: pair[1].bottom)
            lines.insert(number + 1, [Word(field._replace(bottom=field.top - label.height))])
        else:
            apart.append(f"{answer.name}: {field.text}" if answer.name else field.text)
    return apart


def _is_just_above(word: Box, field: Box) -> bool:
    return word.gap_to(field) < 0 and -word.height / 2 < word.bottom - field.top < 2 * word.height


def _insert(line: list[Word], answer: Box) -> None:
    later = (index for index, word in enumerate(line) if word.box.left > answer.left)
    line.insert(next(later, len(line)), Word(answer))
