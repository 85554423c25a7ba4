import stat
import threading

import pytest

from tests.interruptions import assert_old_or_new
from workbench._files import UNICODE, read_text, reading, replacing, replacing_files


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


def save(contents):
    def to(folder):
        with replacing_files(folder, replaces=["*.part"]) as temporary:
            for name, text in contents.items():
                (temporary / name).parent.mkdir(exist_ok=True)
                (temporary / name).write_text(text)

    return to


def load(folder):
    with reading(folder):
        names = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}
        return {name: (folder / name).read_text() for name in names if not name.startswith(".")}


@pytest.mark.slow
def test_an_interrupted_save_of_a_folder_leaves_the_old_or_the_new(tmp_path):
    old, new = {"a": "1", "in/b": "1", "0.part": "1", "1.part": "1"}, {"a": "2", "in/b": "2", "0.part": "2"}
    assert_old_or_new(save(old), save(new), load, tmp_path)
    assert load(tmp_path / "work" / "saved") == new


def test_an_interrupted_save_of_a_file_leaves_the_old_or_the_new(tmp_path):
    def write(text, path):
        with replacing(path) as temporary:
            temporary.write_text(text)

    assert_old_or_new(lambda path: write("1", path), lambda path: write("2", path), lambda p: p.read_text(), tmp_path)


def test_a_save_under_way_is_not_taken_for_litter(tmp_path):
    with replacing(tmp_path / "a") as first, replacing(tmp_path / "b") as second:
        first.write_text("1")
        second.write_text("2")
    assert load(tmp_path) == {"a": "1", "b": "2"}


def test_an_obstacle_stops_a_save_before_it_changes_anything(tmp_path):
    save({"a": "1", "z/notes": "mine"})(tmp_path)
    with pytest.raises(FileExistsError, match="z is in the way"):
        save({"a": "2", "z": "2"})(tmp_path)
    assert load(tmp_path) == {"a": "1", "z/notes": "mine"}


def test_a_folder_from_elsewhere_cannot_delete_files_outside_it(tmp_path):
    (tmp_path / "notes").write_text("mine")
    (tmp_path / "model/.saved").mkdir(parents=True)
    (tmp_path / "model/.saved/stale.json").write_text('["../notes"]')
    with pytest.raises(ValueError, match="lies outside"):
        load(tmp_path / "model")
    assert (tmp_path / "notes").exists()


@pytest.mark.parametrize("link", [".saved", ".saved/files"])
def test_a_link_in_place_of_a_committed_save_is_not_followed(tmp_path, link):
    folder, mine = tmp_path / "model", tmp_path / "mine"
    save({"a": "1"})(folder)
    save({"stale.json": "[]", "files/notes": "mine"})(mine)
    if link == ".saved/files":
        save({"stale.json": "[]"})(folder / ".saved")
    (folder / link).symlink_to(mine)
    assert load(folder) == {"a": "1"}
    save({"a": "2"})(folder)
    assert list(folder.iterdir()) == [folder / "a"]
    assert load(mine) == {"stale.json": "[]", "files/notes": "mine"}


def test_a_save_writes_through_a_link_and_keeps_a_private_file_private(tmp_path):
    folder = tmp_path / "big disk"
    save({"a": "1", "in/b": "1"})(folder)
    files = [folder / "a", folder / "in/b"]
    for file in files:
        file.chmod(0o600)
    (tmp_path / "to_folder").symlink_to(folder)
    (tmp_path / "to_file.txt").symlink_to(folder / "a")
    save({"a": "2", "in/b": "2"})(tmp_path / "to_folder")
    with replacing(tmp_path / "to_file.txt") as temporary:
        assert temporary.suffix == ".txt"
        assert stat.S_IMODE(temporary.parent.stat().st_mode) == 0o700
        temporary.write_text("3")
    assert load(folder) == {"a": "3", "in/b": "2"}
    assert [stat.S_IMODE(file.stat().st_mode) for file in files] == [0o600, 0o600]


def test_a_link_inside_a_folder_cannot_send_a_save_elsewhere(tmp_path):
    (tmp_path / "notes").write_text("mine")
    (tmp_path / "model").mkdir()
    (tmp_path / "model/a").symlink_to(tmp_path / "notes")
    save({"a": "1"})(tmp_path / "model")
    assert (load(tmp_path / "model"), (tmp_path / "notes").read_text()) == ({"a": "1"}, "mine")


def test_a_save_waits_for_a_reader_who_may_read_again_meanwhile(tmp_path):
    save({"a": "1"})(tmp_path)
    saver = threading.Thread(target=save({"a": "2"}), args=[tmp_path])
    with reading(tmp_path):
        assert list(tmp_path.iterdir()) == [tmp_path / "a"]
        saver.start()
        saver.join(0.2)
        with reading(tmp_path):
            assert (tmp_path / "a").read_text() == "1"
    saver.join()
    assert load(tmp_path) == {"a": "2"}


def test_a_tilde_means_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    save({"a": "1"})("~/net")
    assert read_text("~/net/a", 10) == (tmp_path / "net/a").read_text() == "1"


ODD_TEXTS = [
    "",
    "é",
    "🙂" * 2000,
    "Ã©",
    "+/v8-",
    "# coding: cp1252\n€",
    "\x1b[1m\x07¤§" * 900,
    "aB名ж́" * 900,
    "a\ufeff",
]


@pytest.mark.parametrize("encodings", [UNICODE, (*UNICODE, "cp1252")])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_text_reads_alike_however_it_was_saved_and_however_odd_it_looks(tmp_path, encoding, encodings):
    for mark in ["\ufeff", ""] if encoding == "utf-8" else ["\ufeff"]:
        for text, expected in [("é\r\nb\rc\n", "é\nb\nc\n"), *zip(ODD_TEXTS, ODD_TEXTS, strict=True)]:
            (tmp_path / "a").write_bytes((mark + text).encode(encoding))
            assert read_text(tmp_path / "a", 10**5, encodings=encodings) == expected


def test_one_damaged_byte_deep_in_a_long_text_is_found(tmp_path):
    (tmp_path / "a").write_bytes(b"plain words\n" * 10**6 + b"\xe9\nmore\n")
    with pytest.raises(ValueError, match="line 1000001"):
        read_text(tmp_path / "a", 10**8)


@pytest.mark.parametrize(
    ("data", "message"),
    [(b"a\ncaf\xe9", "line 2"), ("ab".encode("utf-16-le"), "byte-order mark"), (b"a" * 101, "limit of 100 bytes")],
)
def test_unreadable_text_says_why(tmp_path, data, message):
    (tmp_path / "a").write_bytes(data)
    with pytest.raises(ValueError, match=message):
        read_text(tmp_path / "a", 100)
