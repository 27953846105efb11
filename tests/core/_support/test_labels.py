import json
from pathlib import Path

import pytest

from onnxport import InputError, read_labels
from onnxport._support.files.labels import for_classes

PETS = ["dog", "bird", "cat"]
FISH = ["tench, Tinca tinca", "goldfish", "shark, man-eater, Carcharodon"]
SYNSETS = [f"n0144{index} {name}" for index, name in enumerate(FISH)]
FOLDERS = sorted(map(str, range(12)))


def names(name, text, count):
    Path(name).write_bytes(text.encode())
    return for_classes(read_labels(Path(name)), count)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("l.txt", "\ndog\n\nbird\rcat"),
        ("l.txt", "cat,2\ndog,0\nbird,1"),
        ("l.txt", "cat: 2\ndog: 0\nbird: 1"),
        ("l.txt", "cat 2\ndog 0\nbird 1"),
        ("l.txt", "cat -> 2\ndog -> 0\nbird -> 1"),
        ("l.txt", "2 - cat\n0 - dog\n1 - bird"),
        ("l.json", '{"ids": [2, 0, 1], "names": ["cat", "dog", "bird"]}'),
        ("l.json", '{"names": ["cat"], "label_to_id": {"cat": 2, "dog": 0, "bird": 1}}'),
        ("l.txt", "# pets\n2\tcat\n0\tdog\n1\tbird\n"),
        ("l.txt", "['dog',\n 'bird', 'cat']"),
        ("l.csv", "2,cat,70\n0,dog,50\n1,bird,70"),
        ("l.csv", "id,name,label\n2,cat,2\n0,dog,0\n1,bird,1"),
        ("l.csv", "id,name,label\n17,cat,2\n18,dog,0\n16,bird,1"),
        ("l.csv", "id,name,label\nn3,cat,2\nn1,dog,0\nn2,bird,1"),
        ("l.csv", "ClassId,SignName\n2,cat\n0,dog\n1,bird"),
        ("l.csv", ",class\n0,dog\n1,bird\n2,cat"),
        ("l.csv", "label,name\n2,cat\n0,dog\n1,bird"),
        ("l.csv", "class,\ndog,0.0e+00\nbird,1.0e+00\ncat,2.0e+00"),
        ("l.csv", 'index,mid,display_name\n0,/m/1,"dog"\n1,/m/2,bird\n2,/m/3,cat'),
        ("l.csv", "id,name,class\n0,dog,mammal\n1,bird,other\n2,cat,mammal"),
        ("l.csv", "name,images\ndog,2\nbird,0\ncat,7"),
        ("l.csv", "class_name\ndog\nbird\ncat"),
        ("l.csv", "Pets, by name\n\n id ; name \n2,0;cat\n0;dog\n1;bird\n;"),
        ("l.json", '[["cat", 2], ["dog", 0], ["bird", 1]]'),
        ("l.json", '{"cat": 2, "dog": 0, "bird": 1}'),
        ("l.json", '{"size": 3, "id2label": {"2": "cat", "0": "dog", "1": "bird"}}'),
        ("l.json", json.dumps({"categories": [{"id": i, "name": n} for i, n in enumerate(PETS)]})),
        ("data.yaml", "path: ../pets\nnc: 3\nnames: [dog, bird, cat]  # in order"),
        ("data.yaml", "train: a\nnames:\n  2: cat\n  0: dog\n  1: bird\ndownload: |\n  x, 1"),
    ],
)
def test_each_form_gives_the_same_names(name, text):
    assert names(name, text, 3) == PETS


@pytest.mark.parametrize(
    ("name", "text", "wanted"),
    [
        ("l.txt", "\n".join(FISH), FISH),
        ("l.txt", "\n".join(SYNSETS), SYNSETS),
        ("l.txt", "\n".join(f"{i}, {name}" for i, name in enumerate(FISH)), FISH),
        ("l.txt", "\n".join(f"{name},{i}" for i, name in enumerate(FISH)), FISH),
        ("l.txt", repr(dict(enumerate(FISH))), FISH),
        ("l.json", json.dumps({i: [f"n0{i}", name] for i, name in enumerate(FISH)}), FISH),
        ("l.txt", "label, tag\nfirst class, cabin", ["label, tag", "first class, cabin"]),
        ("l.txt", "[CLS]\n\n[SEP]", ["[CLS]", "", "[SEP]"]),
        ("l.txt", "grade 1\ngrade 0", ["grade 1", "grade 0"]),
        ("l.txt", "10 euro\n5 dollar", ["10 euro", "5 dollar"]),
        ("l.txt", '"cat,2"\n"dog,0"', ["cat,2", "dog,0"]),
        ("l.txt", "2\n0\n1", ["2", "0", "1"]),
        ("l.txt", "0: 1\n1: 2\n2: 0", ["1", "2", "0"]),
        ("l.csv", "1,30\n0,50", ["50", "30"]),
        ("l.csv", "id,label\n0,1\n1,2\n2,0", ["1", "2", "0"]),
        ("l.json", '{"0": "1", "1": "2", "2": "0"}', ["1", "2", "0"]),
        ("l.json", '{"30": 1, "50": 0}', ["50", "30"]),
        ("l.json", json.dumps({"class_to_idx": {n: i for i, n in enumerate(FOLDERS)}}), FOLDERS),
        ("data.yaml", "names: [no, 007, 1.10, 5]", ["no", "007", "1.10", "5"]),
    ],
)
def test_names_may_hold_commas_and_numbers(name, text, wanted):
    assert names(name, text, len(wanted)) == wanted


@pytest.mark.parametrize(
    ("name", "text", "says"),
    [
        ("l.csv", "cat,2\ndog,O\nbird,1", "line 2: 'O' is no class id"),
        ("l.csv", "Nr;Tier\n0;dog\n1;cat", r"line 1: 'Nr' is no class id(?s:.*)header"),
        ("l.csv", "id,name\n0,dog\n-1,void", "line 3: '-1' is no class id"),
        ("l.csv", "0,dog\n1,bird\n1,cat", "line 3: class 1 is 'cat' here, and 'bird' before"),
        ("l.csv", "id,name,label\n0,cat,1\n1,dog,0", "line 2: 0 and 1 could each be the class id"),
        ("l.csv", "id,en,de\n0,dog,Hund", "line 2: 'dog' and 'Hund' could each be the name"),
        ("l.txt", "2 cat\n1 dog", "line 1: the 2 in '2 cat' may be an id"),
        ("l.json", json.dumps({n: i for i, n in enumerate(FOLDERS)}), "entry 3: 10 and 2 could"),
        ("l.json", '{"n01": "tench"}', "entry 1: 'n01: tench' has no class id"),
        ("l.json", "[null]", "entry 1: None is no name"),
        ("l.csv", "\n \n", "holds no labels"),
        ("l.csv", "id,name\n", "holds no labels"),
        ("l.csv", "id,name\n0,\n1,\n2,", "holds no labels"),
        # The second column of ids would be right for a model with a background class.
        ("l.csv", "id,name,label\n1,cat,0\n2,dog,1", "2 labels, and the model has 3"),
    ],
)
def test_an_unclear_file_is_refused_with_the_line_and_the_value(name, text, says):
    with pytest.raises(InputError, match=says):
        names(name, text, 3)
