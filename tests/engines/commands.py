"""Doctor's flags, for the tests that put them through each engine's real parser."""

from sm12x_plugin.checkpoint import family
from sm12x_plugin.checkpoint.files import find
from tests.engines import whole_model


def spellings(command):
    return [
        flag for flags in (command._VALUED | command._SWITCHES).values() for flag in flags.split()
    ]


def parser_flags(command, monkeypatch):
    """By family. A parser that the installed release lacks is left out."""
    found, checkpoint = {}, find("deepseek-v3")
    for _, _, name in family._FAMILIES:
        monkeypatch.setattr(command, "family_of", lambda checkpoint, name=name: name)
        found[name] = [word for extra in command.extras(checkpoint) for word in extra.words]
    assert all(found[f"deepseek-{name}"] for name in ("v3", "r1", "v3.2", "v4"))
    return found


def for_two_sparks(engine, root):
    folder = whole_model.folder_of(whole_model.Case("12.1", "v4-flash", 2), root)
    commands = whole_model.ask_doctor(engine, folder, "--gpu", "2x Spark")["commands"]
    return [whole_model.split(command)[0] for command in commands]
