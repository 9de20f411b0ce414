"""Intentional informal spellings. Dictionaries lack them, and each is one edit away from some other word."""

from collections.abc import Iterable

_SHORT_FORMS = """
    abt admin af afaik afk aka alr alot ama app apps asap atm bc bday bf bff brb bro bruh bs btw convo cos coz cuz cya
    dm dms dunno eg esp etc faq ffs fml fomo fr ftw fwiw fyi gf gg gimme gonna gotta gtg haha hahaha hbu hehe hmm hmu
    hrs icymi idc idk ig iirc ikr ily im imho imo irl ish jk kinda lemme lil lmao lmfao lmk lol lolol meh mins msg nah
    nbd ngl nope np nsfw nvm obv ofc omfg omg omw op outta pic pics plz pls pov ppl prob probs rip rly rn rofl selfie
    smh smth sorta srsly sry stfu sth tbd tbf tbh tho thru thx tldr tmi tmrw ttyl ty ugh umm uni ur vid vids wanna wbu
    woah wtf wth xd xoxo yall yay yea yep yolo yr yrs yt yup
"""
_CONTRACTION_SUFFIXES = ("n't", "'ve", "'ll", "'re")
_WORDS_CONTRACTED_WITH_IS = ("that", "what", "there", "here", "he", "she", "who", "where", "how")


def list_informal_words(dictionary: Iterable[str]) -> list[str]:
    """List the informal English spellings that count as correct.

    Args:
        dictionary: The words of an English dictionary, from which contractions are taken.

    Returns:
        Short forms such as `ppl`, and contractions without their apostrophes, such as `dont` and `thats`.
    """
    contractions = [word.replace("'", "") for word in dictionary if word.endswith(_CONTRACTION_SUFFIXES)]
    contractions += [f"{word}s" for word in _WORDS_CONTRACTED_WITH_IS]
    return _SHORT_FORMS.split() + contractions
