import pytest

from tests.tools.plans import graph_of, partitioned


def source_of(path):
    return partitioned(graph_of("relu", source=path)).node("relu_default").source


def test_a_plan_is_the_same_in_any_checkout_and_working_directory(tmp_path, monkeypatch):
    texts = set()
    for checkout in (tmp_path / "anna" / "work", tmp_path / "ci"):
        package = checkout / "src" / "nets" / "vision"
        package.mkdir(parents=True)
        for folder in (package, package.parent):
            (folder / "__init__.py").touch()
        for folder in (tmp_path, checkout, package):
            monkeypatch.chdir(folder)
            texts.add(partitioned(graph_of("relu", source=package / "model.py")).to_json())
    assert len(texts) == 1 and '"nets/vision/model.py:14"' in texts.pop()


def test_the_name_of_a_checkout_that_is_a_package_is_left_out(tmp_path):
    (tmp_path / ".git").mkdir()
    (tmp_path / "__init__.py").touch()
    assert source_of(tmp_path / "model.py") == "model.py:14"


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("/home/anna/.venv/lib/python3.12/site-packages/nets/vision/model.py", "nets/vision/model.py"),
        ("/usr/lib/python3/dist-packages/nets/vision/model.py", "nets/vision/model.py"),
        ("C:\\Python\\Lib\\site-packages\\nets\\vision\\model.py", "nets/vision/model.py"),
        ("C:\\Users\\anna\\train.py", "train.py"),
        ("/home/anna/scripts/train.py", "train.py"),
        ("<eval_with_key>.31", "<eval_with_key>"),
    ],
)
def test_installed_code_scripts_and_generated_code(path, name):
    assert source_of(path) == f"{name}:14"
