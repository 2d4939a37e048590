import contextlib
import os
import shutil
import sqlite3
import time

import pytest

FILES = {"best.pt": "best", "log.txt": "one\n", "runs/a/last.pt": "last", "runs/a/notes": "notes"}
WRITES = {
    "overwrite": "open('best.pt', 'w').write('worse')",
    "append": "f = open('log.txt', 'a'); f.write('two'); f.flush()",
    "append, then overwrite": "open('log.txt', 'a').write('two'); open('log.txt', 'w').write('3')",
    "update": "f = open('best.pt', 'r+'); f.write('w'); f.close()",
    "descriptor": "os.write(os.open('best.pt', os.O_WRONLY), b'w')",
    "truncate": "os.truncate('best.pt', 1)",
    "remove": "os.remove('best.pt')",
    "replace": "open('tmp', 'w').write('worse'); os.replace('tmp', 'best.pt')",
    "rotate": "os.rename('best.pt', 'old'); open('old', 'w').write('x'); open('best.pt', 'w')",
    "swap": "os.rename('best.pt', 't'); os.rename('log.txt', 'best.pt'); os.rename('t', 'log.txt')",
    "remove a tree": "shutil.rmtree('runs'); os.makedirs('runs/a'); open('runs/a/last.pt', 'w')",
    "move a tree": "shutil.move('runs', 'old'); open('old/a/notes', 'w').write('changed')",
    "copy over": "shutil.copy('log.txt', 'best.pt')",
    "folder for a file": "os.remove('best.pt'); os.mkdir('best.pt'); open('best.pt/shard', 'w')",
    "file for a folder": "shutil.rmtree('runs'); open('runs', 'w').write('file')",
    "through a link": "open('latest', 'w').write('worse')",
    "point a link elsewhere": "os.remove('latest'); os.symlink('log.txt', 'latest')",
    "a second name": "os.link('best.pt', 'twin'); open('twin', 'w').write('worse')",
    "another directory": "os.chdir('runs/a'); pathlib.Path('../../best.pt').write_text('worse')",
    "zip": "import zipfile; z = zipfile.ZipFile('best.pt', 'a'); z.writestr('x', 'y')",
    "numpy": "import numpy; numpy.ones(3).tofile('best.pt'); numpy.save('new', numpy.ones(3))",
    "safetensors": """
        import numpy, safetensors.numpy
        safetensors.numpy.save_file({'a': numpy.ones(3)}, 'best.pt')
    """,
    "torch": """
        import torch
        torch.save(torch.ones(3), 'best.pt')
        torch.jit.trace(torch.nn.Linear(1, 1), torch.ones(1)).save('log.txt')
    """,
    "child": """
        import subprocess
        subprocess.run([sys.executable, '-c', 'open("best.pt", "w")'], env={}, check=True)
    """,
    "fork": "os.wait() if os.fork() else (os.remove('best.pt'), os._exit(0))",
    "lock": "os.close(os.open('run.lock', os.O_CREAT | os.O_EXCL))",
    "lock folder": "os.mkdir('run.lock')",
    "pid file": "pathlib.Path('run.pid').write_text(str(os.getpid()))",
    "output folder": "os.makedirs('runs/b/logs'); open('runs/b/config', 'w').write('a' * 500)",
    "checkpoint": "note_training(); open('new', 'wb').write(bytes(2**21)); open('new').read()",
}


@pytest.mark.parametrize("source", WRITES.values(), ids=WRITES)
def test_the_folder_is_as_it_was(project, source):
    project.fill(FILES)
    (project.folder / "latest").symlink_to("best.pt")
    before, during = project.contents(), {}
    undone = project.stop(source, lambda: during.update(project.contents()))
    assert during != before
    assert project.contents() == before
    assert undone
    assert not undone.left


@pytest.mark.parametrize("mode", ["delete", "wal"])
def test_a_database_is_put_back_whole(project, mode):
    with contextlib.closing(sqlite3.connect(project.folder / "runs.db")) as database:
        database.executescript(f"pragma journal_mode={mode}; create table t(x)")
    before = project.contents()
    project.stop("""
        import sqlite3
        database = sqlite3.connect('file:runs.db?cache=private', uri=True)
        database.execute('insert into t values (1)'); database.commit()
        database.execute('insert into t values (2)')
    """)
    assert project.contents() == before


def test_a_file_keeps_its_mode_and_time(project):
    project.fill(FILES)
    path = project.folder / "best.pt"
    path.chmod(0o640)
    os.utime(path, (1e9, 1e9))
    project.stop("open('tmp', 'w').write('worse'); os.replace('tmp', 'best.pt')")
    assert (path.stat().st_mode & 0o777, path.stat().st_mtime) == (0o640, 1e9)


def test_reading_copies_nothing_and_is_not_mentioned(project):
    project.fill(FILES)
    with (project.folder / "data.bin").open("wb") as data:
        data.truncate(2**31)
    store = os.environ["XDG_STATE_HOME"]

    def look():
        assert not [name for _, _, names in os.walk(store) for name in names if "." in name]

    assert not project.stop("open('best.pt').read(); open('data.bin', 'r+b').read(1)", look)


def test_a_change_to_a_file_too_large_to_copy_is_reported(project):
    with (project.folder / "data.bin").open("wb") as data:
        data.truncate(2**31)
    os.utime(project.folder / "data.bin", (1e9, 1e9))
    undone = project.stop("open('data.bin', 'r+b').write(b'x')")
    assert "data.bin` (it was too large to back up)" in undone.sentence()


class TestUnrelatedProcesses:
    def test_their_files_stay(self, project):
        project.fill(FILES)
        theirs = {"log.txt": "theirs", "out/theirs": "theirs"}
        project.stop("os.mkdir('out'); open('out/ours', 'w')", lambda: project.fill(theirs))
        assert project.contents()["log.txt"] == project.contents()["out/theirs"] == b"theirs"
        assert "out/ours" not in project.contents()

    def test_their_later_version_stays_and_the_first_is_kept_too(self, project):
        project.fill(FILES)

        def write_later():
            time.sleep(3)
            project.fill({"best.pt": "theirs"})

        undone = project.stop("open('best.pt', 'w').write('ours')", write_later)
        assert project.contents()["best.pt"] == b"theirs"
        with open(f"{undone.backups}{project.folder}/best.pt") as backup:
            assert backup.read() == "best"
        assert "another process writes to it" in undone.sentence()
        shutil.rmtree(undone.backups)

    def test_a_file_that_they_hold_open_is_left(self, project):
        project.fill(FILES)
        with (project.folder / "log.txt").open("a", buffering=1) as log:
            project.stop("open('log.txt', 'a').write('ours\\n')", lambda: log.write("theirs\n"))
        assert project.contents()["log.txt"].endswith(b"theirs\n")


class TestData:
    @pytest.fixture
    def address(self, tmp_path):
        (tmp_path / "remote").write_text("data" * 100)
        return (tmp_path / "remote").as_uri()

    @pytest.mark.parametrize("when", ["", "note_training()"])
    def test_a_finished_download_stays(self, project, address, when):
        project.stop(f"""
            import urllib.request
            {when}
            os.mkdir('data'); urllib.request.urlretrieve({address!r}, 'data/set')
            open('data/run.lock', 'x').close(); open('run.pid', 'w').write('1')
        """)
        assert project.contents() == {"data": None, "data/set": b"data" * 100}

    def test_an_unfinished_download_goes(self, project, address):
        project.stop(f"""
            import urllib.request
            response = urllib.request.urlopen({address!r})
            file = open('set', 'wb', buffering=0); file.write(response.read(200))
        """)
        assert project.contents() == {}

    def test_a_prepared_data_set_stays_whole_and_the_output_goes(self, project):
        project.stop("""
            for name in ('train/a', 'train/done', 'valid/a', 'out/config'):
                os.makedirs(os.path.dirname(name), exist_ok=True)
                open(name, 'w').write('' if 'done' in name else 'text')
            open('train/a').read()
            note_training()
            open('out/last.pt', 'w').write('step 1')
        """)
        assert set(project.contents()) == {"train", "train/a", "train/done", "valid", "valid/a"}

    def test_a_cache_keeps_all_but_its_locks(self, project, monkeypatch):
        monkeypatch.setenv("TRITON_CACHE_DIR", str(project.folder))
        project.stop("note_training(); open('kernel', 'w').write('code'); open('lock', 'x')")
        assert set(project.contents()) == {"kernel"}
