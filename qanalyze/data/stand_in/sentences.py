"""English sentences: everyday ones from a small grammar, and technical ones from Python's help."""

import re

import numpy as np

_WORDS = {
    "person": "a man,a woman,the little girl,two boys,my neighbour,the president,our teacher,"
    "the police,a young doctor,her brother,the director,some tourists,the company,an old farmer,"
    "the government,a black dog,the cat,most people,scientists,the team",
    "did": "bought,found,lost,painted,opened,sold,carried,described,ignored,repaired,loved,"
    "hated,photographed,ordered,dropped,built,remembered,destroyed",
    "doing": "playing the guitar,riding a horse,slicing an onion,running,reading,dancing,"
    "waiting for a bus,swimming,cooking dinner,talking on the phone,sleeping,singing",
    "thing": "a red car,the house,an expensive camera,the letter,three tickets,a bowl of soup,"
    "the new phone,a wooden boat,the report,some flowers,the bridge,a pair of shoes,the money",
    "where": "in the kitchen,near the river,at the airport,in London,on the beach,outside the "
    "hospital,in the snow,across the street,in southern China,at a football match,in New York",
    "when": "yesterday,on Tuesday,last summer,in 1987,after the war,at 6 o'clock,this morning,"
    "before the election,for 25 years,during the storm",
    "work": "the film,this book,the hotel,the service,the food,the story,the music,the acting,"
    "the battery,the ending",
    "quality": "wonderful,boring,too long,surprisingly funny,a complete waste of time,beautiful,"
    "terrible,not bad,clever and moving,cheap,slow,the best in years,disappointing",
    "topic": "inflation,the weather,diabetes,solar power,the Roman Empire,income tax,climate "
    "change,a credit card,the stock market,photosynthesis,democracy,the internet",
}
_FORMS = (
    "{person} is {doing}.",
    "{person} is {doing} {where}.",
    "{person} {did} {thing} {where} {when}.",
    "{when}, {person} said that {person} had {did} {thing}, although nobody {did} {thing}.",
    "{work} was {quality}, but {work} was {quality}.",
    "I think {work} is {quality}!",
    "{work} is {quality} and {quality}, and it's no wonder that {person} {did} it {when}.",
    "what is {topic}?",
    "how does {topic} affect {person} {where}?",
    "why haven't you {did} {thing}? We were {doing} {when}.",
    "{person} warned {when} that {topic} could cost $40 million {where}, according to {person}.",
)
_TECHNICAL_SHARE = 0.25
_PROSE = re.compile(r"(?<=\. )[A-Z][A-Za-z ,'()-]{30,250}\.(?= )")


def sentences(count: int, seed: int) -> list[str]:
    """Generate `count` texts of one to three sentences."""
    from pydoc_data.topics import topics

    generator = np.random.default_rng(seed)
    technical = sorted({*_PROSE.findall(" ".join(" ".join(topics.values()).split()))})

    def sentence() -> str:
        if generator.random() < _TECHNICAL_SHARE:
            return str(technical[generator.integers(len(technical))])
        form = _FORMS[generator.integers(len(_FORMS))]
        text = re.sub(r"{(\w+)}", lambda slot: generator.choice(_WORDS[slot[1]].split(",")), form)
        return text[0].upper() + text[1:]

    lengths = generator.choice([1, 1, 1, 2, 3], count)
    return [" ".join(sentence() for _ in range(length)) for length in lengths]
