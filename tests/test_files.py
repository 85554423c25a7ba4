import pytest

from workbench._files import read_text, replacing, replacing_files


def test_a_failed_write_leaves_the_old_file(tmp_path):
    path = tmp_path / "a.txt"
    path.write_text("old")
    with pytest.raises(ZeroDivisionError), replacing(path) as temporary:
        temporary.write_text(f"new {1 / temporary.write_text('')}")
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]


def test_files_join_a_folder_only_when_all_are_whole(tmp_path):
    folder = tmp_path / "model"
    with replacing_files(folder) as temporary:
        (temporary / "a").write_text("1")
        assert not folder.exists()
    (folder / "notes").write_text("mine")
    with replacing_files(folder) as temporary:
        (temporary / "a").write_text("2")
        assert (folder / "a").read_text() == "1"
        assert list(tmp_path.iterdir()) == [folder]  # its parent may be read-only, or on another disk
    assert {each.name: each.read_text() for each in folder.iterdir()} == {"a": "2", "notes": "mine"}
    assert list(tmp_path.iterdir()) == [folder]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_text_reads_alike_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "a").write_bytes("é\r\nb\rc\n".encode(encoding))
    assert read_text(tmp_path / "a", 100) == "é\nb\nc\n"


@pytest.mark.parametrize(
    ("data", "message"),
    [(b"a\ncaf\xe9", "line 2"), ("ab".encode("utf-16-le"), "byte-order mark"), (b"a" * 101, "limit of 100 bytes")],
)
def test_unreadable_text_says_why(tmp_path, data, message):
    (tmp_path / "a").write_bytes(data)
    with pytest.raises(ValueError, match=message):
        read_text(tmp_path / "a", 100)
