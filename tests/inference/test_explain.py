"""Why, why not, and why was it missed."""

import pickle
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from houghnet.export.checkpoints import _voters
from houghnet.inference import Detector
from houghnet.inference.explain.explanation import Explanation
from houghnet.inference.explain.questions import ask
from houghnet.inference.explain.recording import explain
from houghnet.inference.explain.voters import list_votes
from houghnet.inference.forward_pass import ForwardPass
from houghnet.inference.options import Options
from houghnet.inference.predict.run import Run
from houghnet.inference.predict.sources import find_sources
from houghnet.inference.preprocess.geometry import Resize
from houghnet.inference.preprocess.images import read
from houghnet.inference.trace import Trace
from houghnet.models.errors import InputError
from houghnet.models.families.houghnet import HoughNet
from houghnet.models.spec.card import Card, Category, shipped_names
from tests.support import ASTRONAUT, CAT, box_iou

BLANK = Image.new("RGB", (384, 256), "grey")


def total(votes):
    return votes.prior + sum(voter.vote for voter in votes.voters)


@pytest.fixture(scope="module")
def model(detector):
    opened = {detector.card.name: detector}
    return lambda name: opened.get(name) or opened.setdefault(name, Detector(name, "cpu"))


@pytest.fixture(scope="module")
def result(detector):
    return detector(ASTRONAUT, size=384)


@pytest.mark.parametrize("name", shipped_names())
def test_contrasts_and_misses_add_up(model, name):
    result, blank = (model(name)(photo, size=384) for photo in (ASTRONAUT, BLANK))
    best = result[0]
    assert (best.label, len(blank)) == ("person", 0)
    contrast = result.votes(0, against="dog")
    absent = result.votes(label="zebra", box=best.box)
    nowhere = blank.votes(label="cat", box="10,20,90,70")
    both = blank.votes(label="cat", box=(0, 0, 999, 999), against="dog")
    for votes in (contrast, absent, nowhere, both):
        assert total(votes) == pytest.approx(votes.logit, abs=1e-3)
        assert len(votes.voters) > 20
    assert contrast.logit > 1
    assert max(absent.logit, nowhere.logit) < -2
    assert box_iou(absent.box, best.box) > 0.5
    assert "below the model's threshold" in absent.summary

    # A candidate that the threshold hid is explained with the score that it would have had.
    hidden = model(name)(ASTRONAUT, size=384, threshold=1).votes(label="person", box=best.box)
    assert (hidden.logit, hidden.voters) == (result.votes(0).logit, result.votes(0).voters)


def test_a_miss_and_a_contrast_have_the_logits_that_the_graph_computed(model):
    detector, options = model("coco-votes"), Options(size=384)
    frame = detector.forward(detector.read(ASTRONAUT, options, Trace()), options, Trace())
    result = detector.postprocess(frame, [], options, Trace())
    outputs, names = frame.forward_pass.outputs, [c.name for c in detector.card.categories]
    logits = outputs["dense_votes"][0] + outputs["objectness"][0, :, None]
    logits += detector.bundle.voters["spatial.prior"]
    boxes = frame.forward_pass.resize.boxes_to_original(outputs["dense_boxes"][0])
    for box in ((20, 15, 365, 512), (150, 40, 300, 190), (400, 10, 440, 60), (0, 480, 30, 512)):
        miss, contrast = (result.votes(label="kite", box=box, against=a) for a in (None, "dog"))
        kite, dog = logits[np.abs(boxes - miss.box).sum(axis=1).argmin()][
            [names.index("kite"), names.index("dog")]
        ]
        assert (total(miss), total(contrast)) == pytest.approx((kite, kite - dog), abs=1e-3)


def test_the_decoders_terms_come_out_of_the_prior_and_lie_on_the_object(model):
    result = model("coco-hybrid")(CAT, size=384)
    votes = result.votes(0)
    terms = [voter for voter in votes.voters if voter.source == "decoder"]
    untraced = pickle.loads(pickle.dumps(result)).votes(0)
    assert {voter.source for voter in untraced.voters} == {"spatial"}
    assert untraced.prior - votes.prior == pytest.approx(sum(v.vote for v in terms), abs=1e-3)
    assert untraced.prior - votes.prior > 1

    cat, dog = (result.votes(label=label, box=votes.box) for label in ("cat", "dog"))
    assert result.votes(0, against="dog").logit > 0 < cat.logit - dog.logit


def test_a_rough_box_gets_the_strongest_candidate_and_an_exact_one_its_own(detector):
    result = detector(ASTRONAUT, size=384, threshold=0, classes="person")
    twin = next(n for n in range(1, len(result)) if box_iou(result[n].box, result[0].box) > 0.6)
    exact, rough = (
        result.votes(label="person", box=result.boxes[twin] + (0, shift, 0, 0)) for shift in (0, 20)
    )
    assert (exact.logit, rough.logit) == (result.votes(twin).logit, result.votes(0).logit)


def test_a_stored_explanation_needs_only_the_tracer(result):
    kept = result.explanation
    stored = Explanation.from_bytes(kept.to_bytes(), kept.tracer)
    question = {"label": "dog", "box": (5, 5, 99, 99), "against": "cat"}
    assert list_votes(stored, ask(stored, **question)) == result.votes(**question)


def test_a_weak_map_looks_weak(result):
    def orange(picture):
        red, _, blue = np.asarray(picture, int)[:500].transpose(2, 0, 1)
        return (red - blue).clip(0).sum()

    assert orange(result.vote_map(0)) > 2 * orange(result.vote_map(label="kite", box=result[0].box))


def test_a_bundle_without_priors_explains_only_what_it_detected(result):
    arrays = {k: v for k, v in result.explanation.arrays.items() if "prior" not in k or "/" in k}
    old = result.model_copy(update={"explanation": replace(result.explanation, arrays=arrays)})
    assert old.votes(0) == result.votes(0)
    with pytest.raises(InputError, match="export its checkpoint again"):
        old.votes(label="zebra", box=(0, 0, 9, 9))


@pytest.mark.parametrize(
    ("question", "cause"),
    [
        ({}, "name a detection"),
        ({"label": "cat"}, "both label and box"),
        ({"label": "yeti", "box": "1,2,3,4"}, "no class 'yeti'"),
        ({"label": "cat", "box": "1,2,3"}, "four numbers"),
        ({"label": "cat", "box": "9,2,3,4"}, "x1 < x2"),
        ({"label": "cat", "box": "1,2,inf,nan"}, "finite"),
        ({"label": "cat", "box": "900,900,999,999"}, "outside the photo"),
        ({"number": 0, "label": "cat", "box": "1,2,3,4"}, "without a detection"),
        ({"number": 0, "against": "person"}, "another label"),
        ({"number": 0, "against": "cat", "keypoint": "nose"}, "cannot be used with against"),
    ],
)
def test_a_bad_question_names_its_cause(result, question, cause):
    with pytest.raises(InputError, match=cause):
        result.votes(**question)


def test_predict_asks_each_photo(detector, tmp_path):
    def outputs(out, **question):
        Run(find_sources([CAT], []), out).detect(detector, Options(size=384), question=question)
        return {file.name: file.read_bytes() for file in (out / "drawn").iterdir()}

    assert "cat.jpg.miss.jpg" in outputs(tmp_path / "miss", label="dog", box="0,0,200,200")
    dog, bird = (outputs(tmp_path / label, against=label) for label in ("dog", "bird"))
    assert dog["cat.jpg.votes0.jpg"] != bird["cat.jpg.votes0.jpg"]
    with pytest.raises(InputError, match="other options"):
        outputs(tmp_path / "dog", against="bird")
    with pytest.raises(InputError, match="no class 'yeti'"):
        outputs(tmp_path / "yeti", against="yeti")


@pytest.mark.parametrize("presence", ["voting", "scalable"])
@torch.no_grad()
def test_the_papers_heads_explain_a_miss_with_their_own_logit(presence):
    torch.manual_seed(0)
    categories = [Category(id=n, name=name) for n, name in enumerate(("bolt", "nut"))]
    architecture = {"family": "paper", "presence": presence}
    network = HoughNet(Card(name="", architecture=architecture, categories=categories)).eval()
    head = network.last.presence
    torch.nn.init.normal_(head.voting.evidence.weight, std=3)
    photo, resize = read(Image.open(CAT).resize((128, 96))), Resize.plan(128, 96, 128)
    images = torch.from_numpy(resize.apply(photo.pixels))[None]
    whole = ForwardPass(resize, {name: x.numpy() for name, x in network(images).items()})
    bundle = SimpleNamespace(card=network.card, voters=_voters(network))
    explanation = explain(bundle, photo, whole, [], None)

    logits = head.logits(head(network.backbone(images)[-1]).votes)[0].flatten(1)
    assert logits.std() > 0.01
    for box in ((0, 0, 9, 9), (50, 40, 60, 48)):
        target = ask(explanation, label="nut", box=box, against="bolt")
        bolt, nut = logits[:, target.cell].tolist()
        assert total(list_votes(explanation, target)) == pytest.approx(nut - bolt, abs=1e-3)
        assert box_iou(target.box, box) > 0.3
