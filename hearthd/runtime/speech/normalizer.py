"""Text normalization: finds money, times, dates, ranges and units, and writes them as they are said."""

import datetime
import re
import unicodedata
from collections.abc import Iterable
from decimal import Decimal

from babel import Locale, UnknownLocaleError

from hearthd.runtime.speech.english import English
from hearthd.runtime.speech.language import HOUR_WORDS, Language

# A number neither begins nor ends inside a name, a version or a longer number. Chinese has no spaces.
_START = r"(?<![A-Za-z\d_])(?<!\d[.,:/])"
_END = r"(?![A-Za-z\d_]|[.,:/]\d)"
_WORD_END = r"(?![^\W\u3400-\u9fff]|['’]\w)"
_UNIT_END = rf"{_WORD_END}(?:\.(?= [a-z]))?"  # With the dot of an abbreviation.
_NUMBER = r"\d{1,3}(?:[.,]\d{3}){1,4}(?:[.,]\d{1,6})?|\d{1,15}(?:[.,]\d{1,9})?"
_DASH = r"(?:-| ?– ?)"
_CLOCK = r"([01]?\d|2[0-4])[:h]([0-5]\d)"
_PHONE = (
    r"(?<![\w-])(?:"
    r"\+\d{1,3}(?:[ -]\(?\d{1,4}\)?){3,5}"
    r"|(?:1-)?(?:\(\d{3}\) ?|\d{3}-)\d{3}-\d{4}"
    r"|(?!\d\d[05]-[1-9]\d\d0)\d{3}-\d{4}"  # Two round numbers are a range.
    r"|0\d{2,4}[-/]\d{4,8}|\d{5}-(?!\d{3}0)\d{4}"  # With an area code, and a long ZIP code.
    r")(?![\w-])"
)
_FRACTION_SIGN = "[¼-¾⅐-⅞]"
_UNMISTAKABLE_UNITS = ("km/h", "m/s", "mph", "kWh", "°C", "°F")  # These need no number before them.
# Before these, a time is a score or a scale, and 3/4 is a date or a mark.
_NO_CLOCK_AFTER = re.compile(
    r"(?i)(maßstab|verhältnis|ergebnis|stand|ball|gewann|verlor|scale|ratio|score)\w*:? $"
)
_NO_FRACTION_AFTER = re.compile(r"(?i)\b(on|due|until|till|since|rated?( it)?|scored?|am|vom) $")
_SCALE_WORD = r"(?: (?i:tausend|million\w*|milliard\w*|millones|milioni|mio\.?|mrd\.?))"
_COUNTED_IN_MILLIONS = (" followers", " people", " users", " views", " copies", " subscribers")
_DENOMINATORS = (2, 3, 4, 5, 6, 8, 10, 16)


def _any_of(words: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(words, key=len, reverse=True))) or "(?!)"


def _language(code: str) -> Language | None:
    """`code` is like pt_BR, or like espeak-ng's en-us."""
    code = code.replace("-", "_").replace("cmn", "zh")
    for name in (code, code.partition("_")[0]):
        try:
            locale = Locale.parse(name)
        except (UnknownLocaleError, ValueError):
            continue
        return English(locale) if locale.language == "en" else Language(locale)
    return None


class Normalizer:
    """Text in a language that the CLDR lacks is left as it is."""

    def __init__(self, language_code: str) -> None:
        language = _language(language_code)
        self._rules = _Rules(language) if language else None

    def normalize(self, text: str) -> str:
        return self._rules.apply(text) if self._rules else text


class _Rules:
    def __init__(self, language: Language) -> None:
        self._language = language
        spaced_groups = r"\d{1,3}(?:\s\d{3}){1,4}(?:,\d{1,9})?|" if language.group_mark.isspace() else ""
        number = rf"(?:{spaced_groups}{_NUMBER})"
        amounts = rf"(?:(?P<low>{number}){_DASH})?(?P<amount>{number})"
        signed_amounts = rf"(?:(?P<low>{number}){_DASH}(?P=sign)?)?(?P<amount>{number})"
        unit = rf"(?P<unit>{_any_of(language.units)}){_UNIT_END}"
        fraction_unit = rf"(?P<unit>{_any_of(language.fraction_units)}){_UNIT_END}"
        sign = rf"(?P<sign>{_any_of(language.currencies)})"
        per = rf"(?:/(?P<per>{_any_of(language.units)}){_WORD_END})?"
        month = _any_of(language.months)
        hour_word = HOUR_WORDS.get(language.code, "(?!)")
        standing_alone = [symbol for symbol in _UNMISTAKABLE_UNITS if symbol in language.units]
        # The order matters: a date or a phone number would otherwise be taken for a range.
        rules = (
            (rf"{_START}(?P<year>[12]\d{{3}})[-/](?P<month>\d\d?)[-/](?P<day>\d\d?){_END}", self._iso_date),
            (rf"{_START}(\d\d?)([./-])(\d\d?)\2([12]\d{{3}}|(?<=/)\d\d){_END}", self._local_date),
            (rf"(?<=\d)\.{_DASH}(?=\d\d?\. (?:{month}))", self._dotted_days),
            (rf"(?:\b(?i:am|vom|zum|dem|den) )?{_START}(\d\d?)\. (?={month}|bis zum )", self._dotted_day),
            (rf"{_PHONE}(?!\s?{unit})", self._phone),
            (r"\b(\d{1,2}) ?h (\d\d?) ?m\b", lambda match: f"{match[1]} h {match[2]} min"),
            (rf"(?<=\d/\d){_DASH}(?=\d)", lambda _: f" {language.range_word} "),
            (rf"{_START}{sign} ?(?P<sum>{number}{_SCALE_WORD})", self._large_sum),
            (rf"{_START}(?P<sum>{number}{_SCALE_WORD}) ?{sign}", self._large_sum),
            (rf"(?<=:\d\d) ?[-–] ?(?={_CLOCK})", lambda _: f" {language.range_word} "),
            (rf"{_START}{_CLOCK}(?::([0-5]\d))?{_END}(?: (?:{hour_word}|o'clock)\b)?", self._time),
            (rf"{_START}{sign} ?{signed_amounts}{_END}{per}", self._money),
            (rf"{_START}{amounts}\s?{sign}{_WORD_END}{per}", self._money),
            (
                rf"{_START}(?:(\d{{1,3}})[ -])?([1-9])/(\d\d?)(?!\d|[./]\d)(?:\s?{fraction_unit})?",
                self._fraction,
            ),
            (rf"{_START}{amounts}(?P<space>\s?){unit}{per}", self._measure),
            (rf"(?<![\w/])({_any_of(standing_alone)}){_WORD_END}", self._unit_alone),
            (rf"{_START}(?<!-)({number}){_DASH}({number}){_END}(?!-\d)", self._range),
        )
        self._rules = [(re.compile(pattern), rewrite) for pattern, rewrite in rules]

    def apply(self, text: str) -> str:
        text = re.sub(_FRACTION_SIGN, lambda sign: " " + unicodedata.normalize("NFKD", sign[0]), text)
        text = " ".join(text.replace("⁄", "/").replace("−", "-").split())
        if isinstance(self._language, English):
            text = self._language.expand(text)
        for pattern, rewrite in self._rules:
            text = pattern.sub(rewrite, text)
        return " ".join(text.split())

    def _iso_date(self, match: re.Match[str]) -> str:
        return self._date(int(match["year"]), int(match["month"]), int(match["day"])) or match[0]

    def _local_date(self, match: re.Match[str]) -> str:
        """The language's order of day and month is tried first."""
        first = int(match[1])
        second = int(match[3])
        year = datetime.datetime.strptime(match[4], "%y").year if len(match[4]) == 2 else int(match[4])
        month_first = self._date(year, first, second)
        day_first = self._date(year, second, first)
        if self._language.month_comes_first and match[2] != ".":
            return month_first or day_first or match[0]
        return day_first or month_first or match[0]

    def _date(self, year: int, month: int, day: int) -> str | None:
        try:
            date = datetime.date(year, month, day)
        except ValueError:
            return None
        return self._language.date(date)

    def _dotted_days(self, match: re.Match[str]) -> str:
        return ". bis zum " if self._language.code == "de" else match[0]

    def _dotted_day(self, match: re.Match[str]) -> str:
        """German writes "am 3. Mai". The ordinal's ending depends on the word before it."""
        if self._language.code != "de":
            return match[0]
        preposition = match[0].partition(match[1])[0]
        ruleset = "spellout-ordinal-n" if preposition else "spellout-ordinal"
        return f"{preposition}{self._language.spell(int(match[1]), ruleset)} "

    def _phone(self, match: re.Match[str]) -> str:
        return ", ".join(" ".join(group) for group in re.findall(r"\+?\d+", match[0]))

    def _time(self, match: re.Match[str]) -> str:
        is_duration = match.string[match.end() :].startswith((" Stunden", " Minuten"))
        if is_duration or _NO_CLOCK_AFTER.search(match.string[: match.start()]):
            return match[0]
        said = self._language.time(int(match[1]), int(match[2]))
        if seconds := Decimal(match[3] or 0):
            said += f", {self._language.measure(seconds, 'duration-second')}"
        return said

    def _large_sum(self, match: re.Match[str]) -> str:
        currency = self._language.currencies[match["sign"]]
        return f"{match['sum']} {self._language.currency_name(Decimal(1000), currency)}"

    def _money(self, match: re.Match[str]) -> str:
        language = self._language
        said = language.money(language.parse(match["amount"]), language.currencies[match["sign"]])
        if match["low"]:
            said = f"{match['low']} {language.range_word} {said}"
        return said + self._per(match["per"])

    def _fraction(self, match: re.Match[str]) -> str:
        language = self._language
        whole = int(match[1] or 0)
        numerator = int(match[2])
        denominator = int(match[3])
        if numerator >= denominator or denominator not in _DENOMINATORS:
            return match[0]
        unit = language.fraction_units.get(match["unit"])
        if not (unit or whole) and _NO_FRACTION_AFTER.search(match.string[: match.start()]):
            return match[0]
        if isinstance(language, English):
            return language.fraction(whole, numerator, denominator, unit)
        # The CLDR has no names for fractions, but every language can say a decimal.
        amount = Decimal(str(round(whole + numerator / denominator, 3)))
        return language.measure(amount, unit) if unit else language.digits(amount)

    def _measure(self, match: re.Match[str]) -> str:
        language = self._language
        if match["unit"] == "s" and not match["space"] and match["amount"].endswith("0"):
            return match[0]  # A decade, as in "the 90s".
        if match["unit"] == "m" and match.string[match.end() :].startswith(_COUNTED_IN_MILLIONS):
            return f"{match[0].removesuffix('m')} million"
        if match["unit"] == "г" and re.fullmatch(r"(19|20)\d\d", match["amount"]):
            return match[0]  # Russian shortens "year" and "gram" alike.
        amount = language.parse(match["amount"])
        said = language.digits(amount)
        if language.code == "en" and re.search(r"\b[Aa]n? $", match.string[: match.start()]):
            amount = Decimal(1)  # It is "a 5 kilometer run".
        if match["low"]:
            said = f"{language.digits(language.parse(match['low']))} {language.range_word} {said}"
        return language.measure(amount, language.units[match["unit"]], said) + self._per(match["per"])

    def _unit_alone(self, match: re.Match[str]) -> str:
        return self._language.measure(Decimal(5), self._language.units[match[1]], " ").strip()

    def _per(self, symbol: str | None) -> str:
        return f" {self._language.per(self._language.units[symbol])}" if symbol else ""

    def _range(self, match: re.Match[str]) -> str:
        return f"{match[1]} {self._language.range_word} {match[2]}"
