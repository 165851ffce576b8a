import pytest

from hearthd.runtime.speech.normalizer import Normalizer


@pytest.mark.parametrize(
    ("language", "text", "said"),
    [
        ("en_US", "It costs $49.95.", "It costs 49 dollars and 95 cents."),
        ("en_US", "$1, $0.05 or $5-$10", "1 dollar, 5 cents or 5 to 10 dollars"),
        ("en_US", "$2.5 million at $3/lb", "2.5 million dollars at 3 dollars per pound"),
        ("en_US", "At 8:00 or 8:05 pm", "At 8 o'clock or 8 oh 5 P-M"),
        ("en_US", "3/4/2025", "March fourth, twenty twenty-five"),
        ("en_GB", "3/4/2025", "the third of April twenty twenty-five"),
        ("en_US", "Jan. 5, 1984", "January fifth, nineteen eighty-four"),
        ("en_US", "1/2 tsp. and 1¾ cups", "half a teaspoon and 1 and 3 quarters cups"),
        ("en_US", "10-15 min at 350°F", "10 to 15 minutes at 350 degrees Fahrenheit"),
        ("en_US", "a 5 km run at 12 km/h", "a 5 kilometer run at 12 kilometers per hour"),
        ("en_US", "1205 N Main St, Apt 4", "12 oh 5 North Main Street, Apartment 4"),
        ("en_US", "Call 555-0142", "Call 5 5 5, 0 1 4 2"),
        ("de_DE", "1.200,50 € um 8:30 Uhr", "1200 Euro 50 um 8 Uhr 30"),
        ("de_DE", "am 3. März 2 EL bei 21.5 °C", "am dritten März 2 Esslöffel bei 21,5 Grad Celsius"),
        ("fr_FR", "10-15 min à 8h30", "10 à 15 minutes à 8 heures 30"),
        ("ru_RU", "21 кг и 5 км в 2025 г.", "21 килограмм и 5 километров в 2025 г."),
        ("zh_CN", "温度25°C左右", "温度25摄氏度左右"),
        ("en-gb-x-rp", "£3.50", "3 pounds and 50 pence"),
        ("en_US", "$2-3 million or $5-10k", "2 to 3 million dollars or 5 to 10 thousand dollars"),
        ("en_US", "$1.5 Million from 5m users", "1.5 Million dollars from 5 million users"),
        ("en_US", "325-1000 mg for 1h 30m", "325 to 1000 milligrams for 1 hour 30 minutes"),
        ("en_US", "1/4-1/2 tsp, due 5/16", "a quarter to half a teaspoon, due 5/16"),
        ("de_DE", "€5 Millionen für 1/8 l", "5 Millionen Euro für 0,125 Liter"),
        ("de_DE", "Vom 3.-5. Mai, Maßstab 1:50", "Vom dritten bis zum fünften Mai, Maßstab 1:50"),
        ("de_DE", "0171-1234567", "0 1 7 1, 1 2 3 4 5 6 7"),
        ("unknown", "5 km", "5 km"),
    ],
)
def test_text_is_written_as_it_is_said(language, text, said):
    assert Normalizer(language).normalize(text) == said


@pytest.mark.parametrize(
    "text",
    ["Python 3.11.2", "192.168.1.1", "COVID-19", "the 1990s", "in 2000 years", "2 in all", "2025-13-45"],
)
def test_what_only_looks_like_an_amount_is_left(text):
    assert Normalizer("en_US").normalize(text) == text
