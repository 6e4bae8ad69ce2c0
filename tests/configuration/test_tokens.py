import pytest

from policy_broker_client.errors import UserError
from policy_broker_client.tokens import read_tokens


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_no_word_of_a_comment_is_a_token(tmp_path, encoding, newline):
    (tmp_path / "tokens").write_text("# game team\nfirst \n\n  #équipe\nsec#ond", encoding, newline=newline)
    assert read_tokens("third fourth", tmp_path / "tokens") == ["first", "sec#ond", "third", "fourth"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"first\nsesame # game team", "line 2: a token holds no spaces"),
        (b"# sesame\n", "holds no token"),
        ("sesame".encode("utf-16"), "Save the file as UTF-8"),
        (b"first\n" + "sesame".encode("utf-16-le"), "line 2: a token must be printable ASCII"),
    ],
)
def test_a_bad_file_is_named_and_not_quoted(tmp_path, content, message):
    (tmp_path / "tokens").write_bytes(content)
    with pytest.raises(UserError, match=message) as mistake:
        read_tokens(None, tmp_path / "tokens")
    assert str(tmp_path / "tokens") in str(mistake.value)
    assert "sesame" not in str(mistake.value)


@pytest.mark.parametrize("text", ["# game team\nsesame", "sesame #team"])
def test_a_comment_in_the_setting_is_refused(text):
    with pytest.raises(UserError, match="# comment"):
        read_tokens(text, None)
