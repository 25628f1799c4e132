import codecs
import gzip
import json

import pytest

from kvpool import KVSpec
from kvpool._util.files import open_text
from kvpool.models import from_config

TEXT = """{
  "model_type": "llama",
  "_name_or_path": "modèle {\\"a\\": 1}",
  "num_hidden_layers": 6,
  "hidden_size": 768,
  "num_attention_heads": 24,
  "time_step_limit": [NaN, Infinity]
}
"""
KV = (KVSpec(6, 24, 32),)
SAVED = {
    "plain": TEXT.encode(),
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "cr": TEXT.replace("\n", "\r").encode(),
    "utf-16-be with a mark": codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
    **{name: TEXT.encode(name) for name in ("utf-8-sig", "utf-16", "utf-32")},
    **{name: TEXT.encode(name) for name in ("utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")},
}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "config.json"


def refusal(file, content):
    file.write_bytes(content.encode() if isinstance(content, str) else content)
    with pytest.raises(ValueError) as caught:
        from_config(file)
    assert str(caught.value).startswith(str(file))
    return str(caught.value)


@pytest.mark.parametrize("pack", [bytes, gzip.compress], ids=["bare", "gzip"])
@pytest.mark.parametrize("form", SAVED)
def test_a_config_reads_the_same_however_it_was_saved(file, form, pack):
    file.write_bytes(pack(SAVED[form]))
    assert from_config(file).kv == KV
    with open_text(file) as reader:
        assert list(reader) == TEXT.splitlines(keepends=True)


def test_a_models_folder_stands_for_its_config(file):
    with pytest.raises(FileNotFoundError, match=r"model's folder.*config\.json"):
        from_config(file.parent)
    file.write_bytes(SAVED["plain"])
    assert from_config(str(file.parent)).kv == KV


@pytest.mark.parametrize("value", ['"6"', "6.5", "true", "null", "0", "NaN", "Infinity", "1000000"])
def test_a_bad_size_is_named_by_its_key(file, value):
    message = refusal(file, TEXT.replace(": 6,", f": {value},"))
    assert "json: num_hidden_layers must be a whole number from 1 to 1,024, got " in message


def test_the_key_is_the_language_models_and_not_the_vision_towers(file):
    text = {**json.loads(TEXT), "hidden_size": "wide"}
    config = {"model_type": "mistral3", "vision_config": {"hidden_size": 8}, "text_config": text}
    assert "json: text_config.hidden_size must" in refusal(file, json.dumps(config, indent=1))


BROKEN = {
    "hidden_size is missing": TEXT.replace("hidden_size", "width"),
    "model_type is missing": "{}",
    "expected a JSON object, got list": "[]",
    "got an empty file": " \n",
    "Git LFS pointer": "version https://git-lfs.github.com/spec/v1\n",
    "line 1, column 1: not valid JSON": "<!doctype html>",
    "line 5, column 3: not valid JSON": TEXT.replace("6,", "6"),
    "got the end of the file": TEXT[:-2],
    "'hidden_size' is given twice": TEXT.replace("768,", '768, "hidden_size": 1536,'),
    """bytes e8 after '"_name_or_path": "mod""": TEXT.encode("latin-1"),
    "expected UTF-8 text": gzip.compress(b"\n" * 20_000 + TEXT.encode("latin-1")),
    "expected UTF-16 text": SAVED["utf-16"][:-1],
    "gzip data is damaged or cut short": gzip.compress(SAVED["plain"])[:-12],
    "nested too deeply": "[" * 1_000_000,
    "at most 16,777,216 bytes": gzip.compress(b" " * (1 << 20)) * 4096,
}


@pytest.mark.parametrize("cause", BROKEN)
def test_a_broken_file_is_refused_with_its_cause(file, cause):
    assert cause in refusal(file, BROKEN[cause])
