"""The habits of spoken English that the CLDR does not record."""

import datetime
import re
from decimal import Decimal
from types import MappingProxyType

from babel import Locale

from hearthd.runtime.speech.language import Language

_CENTS = MappingProxyType(
    {"GBP": ("penny", "pence")} | dict.fromkeys(("USD", "EUR", "CAD", "AUD"), ("cent", "cents"))
)
_DENOMINATORS = MappingProxyType({2: "half", 4: "quarter"})
_SCALES = MappingProxyType(
    {"k": "thousand", "K": "thousand", "m": "million", "M": "million", "bn": "billion", "B": "billion"}
)
_STREETS = MappingProxyType(
    {"St": "Street", "Ave": "Avenue", "Rd": "Road", "Blvd": "Boulevard", "Dr": "Drive", "Ln": "Lane"}
    | {"Ct": "Court", "Hwy": "Highway", "Pl": "Place"}
)
_COMPASS = MappingProxyType({"N": "North", "E": "East", "S": "South", "W": "West"})
_ADDRESS = re.compile(
    rf"\b(\d{{1,5}})([A-Za-z]?) (?:([NESW])\.? )?((?:(?:[A-Z][a-z]+|\d+(?:st|nd|rd|th)) ){{1,3}})"
    rf"({'|'.join([*_STREETS, *_STREETS.values()])})\b(?:\.(?!$))?"
)
_PLAIN_REPLACEMENTS = (
    (r"\bApt\b\.?(?= #?\d)", "Apartment"),
    (r"(?:\bNo\. ?|(?<!\w)#)(?=\d)", "number "),
    (r"~ ?(?=[\d$€£])", "about "),
    (r"\b24/7\b", "24 7"),
    (r"\b(\d)['′] ?(\d\d?)[\"″]", r"\1 foot \2"),
    (r"(?<=\d) ?x ?(?=\d)", " by "),
    (r"(?<=\d) ?(?:/|per )(?=(?:hour|day|night|week|month|year|person)\b)", " per "),
    (r"\band/or\b", "and or"),
    (r"(?<![\w.])\.(?=\d)", "0."),
    (r"(?<=\d)/mo\b", " per month"),
)
_MERIDIEM = r"(?i:([ap])(?:m\b|\.m\b(?:\.(?!$))?))"
_YEAR = r"(1[1-9]\d\d|20\d\d)(?![\w%°]|[.,:/-]\d)"


# Four digits before a plural or a unit are more likely a count than a year.
_COUNTED = r" (?!(?:was|is|has|as)\b)(?:\w+s|m|km|g|kg|ml|W)\b"
_DAY = r"([12]\d|3[01]|0?[1-9])(?:st|nd|rd|th)?\b"
_LARGE_SUM = r"([$€£])(?:(\d[\d.,]*)[-–]\1?)?(\d[\d.,]*)(k|K|m|M|bn|B|\s(?i:thousand|[mb]illion|trillion))\b"
_TWELVE_HOUR_TIME = rf"(?<![\d:.])\b(1[0-2]|0?[1-9])(?:[:.]([0-5]\d))? ?{_MERIDIEM}"
_DASH_BETWEEN_TIMES = r"(?<=[AP]-M) ?[-–] ?(?=\d)|(?<=\d) ?[-–] ?(?=\d\d? (?:\w+ ){0,2}[AP]-M)"
# After a fraction these need "of a", though they are no abbreviations.
_SPELLED_UNITS = (
    "volume-cup",
    "volume-teaspoon",
    "volume-tablespoon",
    "length-inch",
    "length-mile",
    "mass-pound",
)


class English(Language):
    def __init__(self, locale: Locale) -> None:
        super().__init__(locale)
        self.fraction_units = self.units | {unit.partition("-")[2]: unit for unit in _SPELLED_UNITS}

    def expand(self, text: str) -> str:
        """Rewrites what only English text has. It goes before the rules that all languages share."""
        for pattern, replacement in _PLAIN_REPLACEMENTS:
            text = re.sub(pattern, replacement, text)
        text = _ADDRESS.sub(self._address, text)
        text = re.sub(r"(?<=, [A-Z]{2} )\d{5}\b", lambda zip_code: " ".join(zip_code[0]), text)
        text = re.sub(_LARGE_SUM, self._large_sum, text)
        text = re.sub(_TWELVE_HOUR_TIME, self._twelve_hour_time, text)
        text = re.sub(_DASH_BETWEEN_TIMES, " to ", text)
        text = self._dates(self._full_months(text))
        text = re.sub(rf"\b(1[1-9]\d\d|20\d\d)[-–]{_YEAR}(?!{_COUNTED})", self._years, text)
        return re.sub(
            rf"\b((?i:in|since|until|from|by|year) ){_YEAR}(?!{_COUNTED})", self._ending_in_year, text
        )

    def _full_months(self, text: str) -> str:
        names = {month[:3]: month for month in self.months} | {"Sept": "September"}
        short = "|".join(names)
        text = re.sub(rf"\b({short})\b\.?(?= \d)", lambda match: names[match[1]], text)
        return re.sub(rf"(?<=\d )({short})\b", lambda match: names[match[1]], text)

    def _dates(self, text: str) -> str:
        month = rf"(?:{'|'.join(self.months)})\b"
        text = re.sub(rf"\b({month},? (?:\d\d?(?:st|nd|rd|th)?,? )?){_YEAR}", self._ending_in_year, text)
        text = re.sub(
            rf"\b({month} \d\d?)[-–]{_DAY}", lambda match: f"{match[1]} to {self._day(match[2])}", text
        )
        text = re.sub(rf"\b({month} ){_DAY}(?![:.,]\d)", lambda match: match[1] + self._day(match[2]), text)
        day_first = rf"(?:\b[Tt]he )?(?<![\d:.,-])\b{_DAY} (?:of )?(?={month})"
        return re.sub(day_first, lambda match: f"the {self._day(match[1])} of ", text)

    def _day(self, day: int | str) -> str:
        return self.spell(int(day), "spellout-ordinal")

    def _ending_in_year(self, match: re.Match[str]) -> str:
        return match[1] + self.year(int(match[2]))

    def _years(self, match: re.Match[str]) -> str:
        return f"{self.year(int(match[1]))} to {self.year(int(match[2]))}"

    def _address(self, match: re.Match[str]) -> str:
        number, letter, direction, name, street = match.groups()
        if len(number) in (3, 4) and not number.endswith("00"):
            number = f"{number[:-2]} {_two_digits(int(number[-2:]))}"
        words = [number, letter, _COMPASS.get(direction, ""), name.strip(), _STREETS.get(street, street)]
        return " ".join(filter(None, words))

    def _large_sum(self, match: re.Match[str]) -> str:
        sign, low, high, scale = match.groups()
        number = f"{low} to {high}" if low else high
        name = self.currency_name(Decimal(1000), self.currencies[sign])
        return f"{number} {_SCALES.get(scale, scale.strip())} {name}"

    def _twelve_hour_time(self, match: re.Match[str]) -> str:
        minute = int(match[2] or 0)
        minutes = f" {_two_digits(minute)}" if minute else ""
        # The hyphen makes espeak-ng say the letter A, and not the article.
        return f"{int(match[1])}{minutes} {match[3].upper()}-M"

    def currency_name(self, amount: Decimal, currency: str) -> str:
        """Without its country: people say dollars, and not US dollars."""
        name = super().currency_name(amount, currency)
        is_familiar = currency in ("USD", "GBP", "JPY", "INR", self.currencies["$"])
        return name.split()[-1] if is_familiar else name

    def money(self, amount: Decimal, currency: str) -> str:
        cents = amount % 1 * 100
        if not cents or cents % 1 or currency not in _CENTS:
            return super().money(amount, currency)
        singular, plural = _CENTS[currency]
        change = f"{int(cents)} {singular if cents == 1 else plural}"
        return f"{super().money(amount // 1, currency)} and {change}" if amount >= 1 else change

    def time(self, hour: int, minute: int) -> str:
        if minute:
            return f"{hour} {_two_digits(minute)}"
        if hour == 0:
            return "midnight"
        return f"{hour} o'clock" if hour <= 12 else f"{hour} hundred"

    def date(self, date: datetime.date) -> str:
        month = self.months[date.month - 1]
        if self.month_comes_first:
            return f"{month} {self._day(date.day)}, {self.year(date.year)}"
        return f"the {self._day(date.day)} of {month} {self.year(date.year)}"

    def fraction(self, whole: int, numerator: int, denominator: int, unit: str | None) -> str:
        part = _DENOMINATORS.get(denominator) or self.spell(denominator, "spellout-ordinal")
        if numerator > 1:
            words = f"{numerator} {part}s"
        else:
            words = f"an {part}" if part.startswith("e") else f"a {part}"
        if whole:
            words = f"{whole} and {words}"
            return self.measure(Decimal(2), unit, words) if unit else words
        if not unit:
            return words
        name = self.measure(Decimal(1), unit).removeprefix("1 ")
        article = "an" if name.startswith(("ounce", "hour")) else "a"
        return f"half {article} {name}" if denominator == 2 else f"{words} of {article} {name}"


def _two_digits(number: int) -> str:
    return f"oh {number}" if number < 10 else str(number)
