import pytest

from tests.interruptions import assert_old_or_new
from workbench._files import read_text, reading, replacing, replacing_files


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


def test_a_tilde_means_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    save({"a": "1"})("~/net")
    assert read_text("~/net/a", 10) == (tmp_path / "net/a").read_text() == "1"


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
