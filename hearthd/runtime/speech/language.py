"""How a language says amounts, dates and times. Babel and unicode-rbnf supply Unicode's CLDR.

A plain number stays in digits, since espeak-ng says those in every language.
"""

import datetime
import re
from decimal import Decimal
from types import MappingProxyType

from babel import Locale, dates, numbers, units
from unicode_rbnf import FormatPurpose, RbnfEngine

from hearthd.runtime.speech.symbols import CURRENCIES, UNITS

# The CLDR has no words for the dash of a range, or for the colon of a time.
_RANGE_WORDS = MappingProxyType(
    {"en": "to", "de": "bis", "fr": "à", "es": "a", "it": "a", "pt": "a", "nl": "tot", "sv": "till"}
    | {"da": "til", "no": "til", "pl": "do", "cs": "až", "ru": "до", "uk": "до", "zh": "到"}
)
HOUR_WORDS = MappingProxyType({"de": "Uhr", "fr": "heures", "nl": "uur", "zh": "点"})


class Language:
    def __init__(self, locale: Locale) -> None:
        self.locale = locale
        self.code = locale.language
        self.range_word = _RANGE_WORDS.get(self.code, "")
        self.decimal_mark = numbers.get_decimal_symbol(locale)
        self.group_mark = numbers.get_group_symbol(locale)
        self.month_comes_first = re.match("[^d]*M", locale.date_formats["short"].pattern) is not None
        self.months = list(locale.months["format"]["wide"].values())
        self.units = self._units()
        self.fraction_units = self.units  # What may follow a fraction.
        self.currencies = dict(CURRENCIES)
        for currency in numbers.get_territory_currencies(locale.territory or ""):
            self.currencies[numbers.get_currency_symbol(currency, locale)] = currency
        has_rules = self.code in RbnfEngine.get_supported_languages()
        self._rules = RbnfEngine.for_language(self.code) if has_rules else None

    def _units(self) -> dict[str, str]:
        """Each abbreviation's unit, for the units that have a name in this language."""
        common = {}
        own = {}
        for symbol, unit in UNITS.items():
            try:
                short = units.format_unit(2, unit, "short", locale=self.locale)
            except units.UnknownUnitError:
                continue
            common[symbol] = unit
            own_symbol = " ".join(short.replace("2", "").split()).rstrip(".")
            if self.code != "en" and any(map(str.isalpha, own_symbol)):
                own[own_symbol] = unit
        return own | common

    def parse(self, number: str) -> Decimal:
        """Takes the language's own marks, and also the decimal point that programs write in any language."""
        separator = rf"[\s{self.group_mark}]"
        if re.fullmatch(rf"[1-9]\d{{0,2}}({separator}\d{{3}})+([{self.decimal_mark}]\d+)?", number):
            number = re.sub(separator, "", number)
        whole, fraction = re.findall(r"^(.*?)(?:[.,](\d+))?$", number)[0]
        whole = re.sub(r"\D", "", whole)
        return Decimal(f"{whole}.{fraction}")

    def digits(self, amount: Decimal) -> str:
        return f"{amount:f}".replace(".", self.decimal_mark)

    def measure(self, amount: Decimal, unit: str, said: str = "") -> str:
        """`said` takes the place of the amount, which then only chooses the plural form."""
        phrase = units.format_unit(amount, unit, "long", format="0", locale=self.locale)
        return re.sub(r"\d+", said or self.digits(amount), phrase, count=1)

    def per(self, unit: str) -> str:
        """As in "per kilogram"."""
        phrase = units.format_compound_unit(1, "length-meter", 1, unit, length="long", locale=self.locale)
        return str(phrase).replace(self.measure(Decimal(1), "length-meter"), "").strip("/ ")

    def money(self, amount: Decimal, currency: str) -> str:
        whole = int(amount)
        cents = (amount - whole) * 100
        if cents % 1 or (cents and not whole) or self.code == "zh":
            return f"{self.digits(amount)} {self.currency_name(amount, currency)}"
        return f"{whole} {self.currency_name(Decimal(whole), currency)} {int(cents) or ''}".strip()

    def currency_name(self, amount: Decimal, currency: str) -> str:
        return numbers.get_currency_name(currency, amount, self.locale)

    def time(self, hour: int, minute: int) -> str:
        if self.code in HOUR_WORDS:
            return f"{hour} {HOUR_WORDS[self.code]} {minute or ''}".strip()
        return f"{hour} {minute:02}" if minute else str(hour)

    def date(self, date: datetime.date) -> str:
        pattern = self.locale.date_formats["long"].pattern
        if self.code == "ru":
            day = self.spell(date.day, "spellout-ordinal-neuter")
            pattern = pattern.replace("d ", f"'{day}' ").replace("'г'.", "'года'")
        pattern = re.sub(r"\by\b|y(?=年)", f"'{self.year(date.year)}'", pattern)
        return dates.format_date(date, pattern, self.locale)

    def year(self, year: int) -> str:
        if self.code == "zh":
            return " ".join(str(year))
        if self._rules is None or "spellout-numbering-year" not in self._rules.rulesets:
            return str(year)
        return self._rules.format_number(year, FormatPurpose.YEAR).text.replace("'", "’")

    def spell(self, number: int, ruleset: str) -> str:
        assert self._rules
        return self._rules.format_number(number, ruleset_names=[ruleset]).text
