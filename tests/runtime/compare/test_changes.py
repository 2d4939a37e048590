"""The changes that people make. A comment `# here` marks the line that must be blamed."""

import pytest

BUILD = "model = Net()"
OPTIMISER = "optimiser = torch.optim.AdamW(model.parameters(), lr=1e-2)"
LOSS = "loss = F.cross_entropy(model(x), y)"
BACKWARD, STEP, CLEAR = "loss.backward()", "optimiser.step()", "optimiser.zero_grad()"
BRANCH = "branch = self.middle(hidden).tanh()"
STEM, HEAD = "self.stem = nn.Linear(6, 16)", "self.head = nn.Linear(16, 4)"
SEED = "torch.manual_seed(0)"
PASS = "loss_of(batch).backward()"
EACH_PART, PART_PASS = "for part in batch.chunk(4):\n    ", "(loss_of(part) / 4).backward()"
CLIP = "nn.utils.clip_grad_norm_(model.parameters(), 0.5)"
BLOCK = "hidden = block(hidden)"
CHECKPOINT = "hidden = torch.utils.checkpoint.checkpoint(block, hidden, use_reentrant={})"
SEPARATE = "self.q, self.k, self.v = (nn.Linear(16, 16) for _ in range(3))"
PARTS = "parts = self.q(x), self.k(x), self.v(x)"

DROPOUT = {"nn.Dropout(0.0)": "nn.Dropout(0.2)"}
PLAIN_SGD = {OPTIMISER: "optimiser = torch.optim.SGD(model.parameters(), lr=0.1)"}
FUSED = {SEPARATE: "self.qkv = nn.Linear(16, 48)", PARTS: "parts = self.qkv(x).chunk(3, -1)"}
REORDERED = {HEAD: "", STEM: f"{HEAD}\n{STEM}"}
ACCUMULATED = {PASS: EACH_PART + PART_PASS}
DATA_IN_LOOP = {CLEAR: f"{CLEAR}\nx = torch.randn(16, 6)"}


def autocast(dtype="bfloat16"):
    return {LOSS: f"with torch.autocast('cpu', torch.{dtype}):\n    {LOSS}"}


def scaled(scale, step="scaler.step(optimiser)", options=""):
    return {
        OPTIMISER: f"{OPTIMISER[:-1]}{options})\nscaler = torch.amp.GradScaler('cpu', {scale})",
        BACKWARD: "scaler.scale(loss).backward()",
        STEP: f"{step}\nscaler.update()",
    }


def by_hand(update="p -= 0.1 * p.grad", clear="model.zero_grad()"):
    step = f"with torch.no_grad():\n    for p in model.parameters():\n        {update}"
    return {PLAIN_SGD[OPTIMISER]: "", CLEAR: clear, STEP: step}


def custom_tanh(derivative, forward="x.tanh()"):
    definition = f"""
        class Tanh(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.save_for_backward(y := {forward})
                return y

            @staticmethod
            def backward(ctx, grad):  {"# here" * ("# here" in derivative)}
                (y,) = ctx.saved_tensors
                return grad * {derivative}

        {SEED}
    """
    return {SEED: definition, BRANCH: "branch = Tanh.apply(self.middle(hidden))"}


def adam_by_hand(correction):
    return {
        OPTIMISER: "moments = {p: [0, 0] for p in model.parameters()}\nt = 0",
        CLEAR: "model.zero_grad()",
        STEP: f"""
            t += 1
            for p, m in moments.items():
                m[:] = 0.9 * m[0] + 0.1 * p.grad, 0.999 * m[1] + 0.001 * p.grad**2
                size = (m[1] / (1 - 0.999**t)).sqrt() + 1e-8
                p.data.mul_(1 - 1e-4).sub_(1e-2 * m[0] / {correction} / size)  # here
        """,
    }


MASTERS = {
    OPTIMISER: """
        masters = [p.detach().clone().requires_grad_() for p in model.parameters()]
        model.bfloat16()
        optimiser = torch.optim.AdamW(masters, lr=1e-2)
    """,
    LOSS: "loss = F.cross_entropy(model(x.bfloat16()).float(), y)",
    STEP: f"""
        for master, p in zip(masters, model.parameters()):
            master.grad, p.grad = p.grad.float(), None
        {STEP}
        for master, p in zip(masters, model.parameters()):
            p.data.copy_(master)
    """,
}

EQUIVALENT = {
    "no seed": ("classifier", {}, {SEED: ""}),
    "renamed": ("classifier", {"self.middle =": "self.mix =", "self.middle(": "self.mix("}),
    "reordered": ("classifier", REORDERED),
    "renamed and reordered": (
        "decoder",
        {
            SEPARATE: "self.c, self.b, self.a = (nn.Linear(16, 16) for _ in range(3))",
            PARTS: "parts = self.a(x), self.b(x), self.c(x)",
        },
    ),
    "random numbers shifted": ("classifier", {BUILD: f"nn.Linear(3, 3)\n{BUILD}"}, DATA_IN_LOOP),
    "fused qkv": ("decoder", FUSED),
    "qkv split": ("decoder", {}, None, FUSED),
    "accumulation": ("decoder", ACCUMULATED),
    "accumulation with dropout": ("decoder", ACCUMULATED, DROPOUT),
    "checkpoint with dropout": ("decoder", {BLOCK: CHECKPOINT.format(False)}, DROPOUT),
    "reentrant checkpoint": ("decoder", {BLOCK: CHECKPOINT.format(True)}),
    "all three": ("decoder", ACCUMULATED | FUSED | {BLOCK: CHECKPOINT.format(False)}, DROPOUT),
    "custom function": ("classifier", custom_tanh("(1 - y * y)")),
    "bfloat16": ("classifier", autocast()),
    "bfloat16 with relu": ("classifier", autocast(), {".tanh()": ".relu()"}),
    "bfloat16 before a batch norm": ("classifier", autocast(), {"LayerNorm": "BatchNorm1d"}),
    "float16 that overflows": (
        "classifier",
        autocast("float16") | scaled(2**22),
        {"4, 16, 6": "16, 16, 6", "(4, 16))": "(16, 16))"},
    ),
    "fused optimiser and scaler": ("classifier", scaled(1024, options=", fused=True")),
    "float64": ("classifier", {BUILD: "model = Net().double()", "model(x)": "model(x.double())"}),
    "master weights": ("classifier", MASTERS),
    "sgd by hand": ("classifier", by_hand(), PLAIN_SGD),
    "sgd no longer by hand": ("classifier", {}, PLAIN_SGD, by_hand()),
    "adam by hand": ("classifier", adam_by_hand("(1 - 0.9**t)")),
    "accumulation by hand": (
        "classifier",
        by_hand()
        | {
            BACKWARD: "",
            LOSS: "for a, b in zip(x.chunk(4), y.chunk(4)):\n"
            "    (F.cross_entropy(model(a), b) / 4).backward()",
        },
        PLAIN_SGD,
    ),
    "autograd.grad": (
        "classifier",
        by_hand("p -= 0.1 * grads.pop(0)")
        | {BACKWARD: "grads = list(torch.autograd.grad(loss, [*model.parameters()]))"},
        PLAIN_SGD,
    ),
    "decay by hand": (
        "classifier",
        {
            "AdamW": "Adam",
            STEP: f"for p in model.parameters():\n    p.data.mul_(1 - 1e-4)\n{STEP}",
        },
    ),
    "closure": ("classifier", {BACKWARD: "", STEP: "optimiser.step(lambda: loss.backward())"}),
    "step in backward": (
        "classifier",
        {
            OPTIMISER: """
                steps = {p: torch.optim.AdamW([p], lr=1e-2) for p in model.parameters()}
                for p in steps:
                    p.register_post_accumulate_grad_hook(lambda p: steps[p].step())
            """,
            CLEAR: "model.zero_grad()",
            STEP: "",
        },
    ),
    "sparse embedding": (
        "decoder",
        {"nn.Embedding(20, 16)": "nn.Embedding(20, 16, sparse=True)"},
        {"self.head.weight = self.embed.weight": "", "optim.Adam": "optim.SGD", CLIP: ""},
    ),
}

BROKEN = {
    "loss not divided": (
        "decoder",
        {PASS: "for part in batch.chunk(4):\n    loss_of(part).backward()  # here"},
        {CLIP: ""},
    ),
    "sum for mean": ("classifier", {LOSS: f"{LOSS[:-1]}, reduction='sum')  # here"}),
    "label smoothing": ("classifier", {LOSS: f"{LOSS[:-1]}, label_smoothing=0.01)  # here"}),
    "cleared for each part": (
        "decoder",
        {PASS: f"{EACH_PART}{CLEAR}  # here\n    {PART_PASS}"},
    ),
    "backward for the last part": (
        "decoder",
        {PASS: f"{EACH_PART}loss = loss_of(part) / 4\n{BACKWARD}  # here"},
    ),
    "never cleared": ("classifier", {CLEAR: "", BACKWARD: f"{BACKWARD}  # here"}),
    "cleared before the step": ("classifier", {STEP: f"{CLEAR}  # here\n{STEP}"}),
    "other clip": ("decoder", {CLIP: CLIP.replace("0.5)", "0.4)  # here")}),
    "no clip": ("decoder", {CLIP: "", STEP: f"{STEP}  # here"}),
    "clip for each part": (
        "decoder",
        {
            CLIP: "",
            PASS: f"{ACCUMULATED[PASS]}\n    {CLIP}  # here",
        },
    ),
    "never unscaled": (
        "classifier",
        scaled(1024, step=STEP)
        | {"scaler.update()": "", "(loss).backward()": "(loss).backward()  # here"},
    ),
    "wrong backward": ("classifier", custom_tanh("(1 - y)  # here")),
    "wrong backward in bfloat16": ("classifier", custom_tanh("(1 - y)  # here") | autocast()),
    "wrong forward": (
        "classifier",
        custom_tanh("(1 - y * y)", forward="x.clamp(-1, 1)") | {"-1, 1))": "-1, 1))  # here"},
    ),
    "detached": ("classifier", {BRANCH: "branch = self.middle(hidden.detach()).tanh()  # here"}),
    "no_grad": ("classifier", {BRANCH: f"with torch.no_grad():\n    {BRANCH}  # here"}),
    "detached weight": (
        "classifier",
        {
            "self.middle(hidden)": "F.linear(hidden, self.middle.weight.data, self.middle.bias)",
            ".tanh()": ".tanh()  # here",
        },
    ),
    "hook": ("classifier", {BRANCH: f"{BRANCH}\nbranch.register_hook(lambda g: -g)  # here"}),
    "frozen": ("classifier", {BUILD: f"{BUILD}\nmodel.middle.requires_grad_(False)  # here"}),
    "left out of the optimiser": (
        "classifier",
        {OPTIMISER: "optimiser = torch.optim.AdamW([*model.parameters()][2:], lr=1e-2)  # here"},
    ),
    "other epsilon": ("classifier", {"LayerNorm(16)": "LayerNorm(16, eps=1e-3)  # here"}),
    "lost residual": ("classifier", {"self.head(hidden + branch)": "self.head(branch)  # here"}),
    "lost term": (
        "classifier",
        {LOSS: f"{LOSS}  # here"},
        None,
        {BACKWARD: "(loss + 0.01 * model.head.weight.square().sum()).backward()"},
    ),
    "mask off by one": ("decoder", {"triu(1).bool()": "triu(2).bool()  # here"}),
    "labels not shifted": ("decoder", {"labels = batch[:, 1:]": "labels = batch[:, :-1]  # here"}),
    "heads mixed up": (
        "decoder",
        {".transpose(1, 2).flatten(2)": ".reshape(-1, 7, 16)  # here"},
    ),
    "fused qkv, other scale": (
        "decoder",
        FUSED
        | {"8**0.5).masked_fill(future, -torch.inf)": "4).masked_fill(future, -torch.inf)  # here"},
    ),
    "reordered, detached": (
        "classifier",
        REORDERED | {"hidden + branch)": "hidden.detach() + branch)  # here"},
    ),
    "checkpoint forgets its masks": (
        "decoder",
        {BLOCK: CHECKPOINT.format("False, preserve_rng_state=False") + "  # here"},
        DROPOUT,
    ),
    "dropout lost": ("decoder", {"self.drop(self.out(mixed))": "self.out(mixed)  # here"}, DROPOUT),
    "accumulation with dropout, other scale": (
        "decoder",
        ACCUMULATED | {"(hidden) / 4": "(hidden) / 4.1  # here"},
        DROPOUT,
    ),
    "other decay": ("classifier", {"lr=1e-2)": "lr=1e-2, weight_decay=0.1)  # here"}),
    "adam for adamw": (
        "classifier",
        {"AdamW": "Adam", "lr=1e-2)": "lr=1e-2, weight_decay=1e-2)  # here"},
    ),
    "schedule for each part": (
        "decoder",
        {
            "schedule.step()": "",
            PASS: f"{EACH_PART}{PART_PASS}\n    schedule.step()  # here",
        },
    ),
    "other rate by hand": ("classifier", by_hand("p -= 0.102 * p.grad  # here"), PLAIN_SGD),
    "adam without correction": ("classifier", adam_by_hand("0.1")),
    "never cleared by hand": (
        "classifier",
        by_hand(clear="") | {BACKWARD: f"{BACKWARD}  # here"},
        PLAIN_SGD,
    ),
    "masters not copied back": (
        "classifier",
        MASTERS
        | {
            "p.data.copy_(master)": "pass",
            "optimiser.step(": "optimiser.step(  # here\nNone",
        },
    ),
}

INCOMPARABLE = {
    "other batches": ("different data", {"zip(inputs, targets,": "zip(inputs.flip(0), targets,"}),
    "other labels": ("different data", {"zip(inputs, targets,": "zip(inputs, targets.flip(0),"}),
    "other seed": ("different data", {SEED: "torch.manual_seed(1)"}),
    "half the batch": ("different data", {"model(x), y)": "model(x[:8]), y[:8])"}),
    "other data in bfloat16": ("different data", {"zip(inputs,": "zip(-inputs,"} | autocast()),
    "noise": ("random numbers", {BRANCH: f"{BRANCH} + 0.1 * torch.randn_like(hidden)"}),
    "another layer": (
        "different weights",
        {
            BRANCH: "branch = self.more(self.middle(hidden)).tanh()",
            HEAD: f"{HEAD}\nself.more = nn.PReLU()",
        },
    ),
    "stops early": ("only 2 of 3 steps", {"zip(inputs, targets,": "zip(inputs[:2], targets[:2],"}),
    "never trains": ("no backward pass", {BACKWARD: "", STEP: ""}),
}


def run(compare, fixture, edits, shared=None, reference=None):
    return compare(fixture, edits, shared, reference=reference)


@pytest.mark.parametrize("name", EQUIVALENT)
def test_an_equivalent_change_passes(compare, name):
    report = run(compare, *EQUIVALENT[name])
    assert ([f.message for f in report.findings], report.summary["incomplete"]) == ([], None)
    assert report.summary["steps"] >= 3
    assert report.summary["equal"] == report.summary["parameters"] >= 8


def test_a_master_copy_stands_for_a_parameter_that_is_unused_at_first(compare):
    summary = compare("experts", {}).summary
    assert (summary["equal"], summary["parameters"]) == (4, 4)


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_change_is_found_at_its_line(compare, name):
    report = run(compare, *BROKEN[name])
    assert report.status == 1, report.summary["incomplete"]
    (finding,) = report.findings
    assert finding.path.endswith("candidate.py")
    assert "# here" in finding.location.source_line(), finding.message


@pytest.mark.parametrize("name", INCOMPARABLE)
def test_what_cannot_be_compared_neither_passes_nor_fails(compare, name):
    reason, edits = INCOMPARABLE[name]
    report = compare("classifier", edits)
    assert report.status == 3, [finding.message for finding in report.findings]
    assert reason in report.summary["incomplete"]


def test_a_mean_of_means_is_named(compare):
    masked = LOSS.replace("y)", "y, ignore_index=0)")
    in_parts = f"for x, y in zip(x.chunk(2), y.chunk(2)):\n    {masked}\n    (loss / 2).backward()"
    report = compare("classifier", {BACKWARD: "", LOSS: in_parts}, reference={LOSS: masked})
    (finding,) = report.findings
    assert "averages each of 2 parts" in finding.message


def test_eval_mode_is_named_as_a_cause(compare):
    dropped = {BRANCH: "branch = F.dropout(self.middle(hidden).tanh(), 0.2, self.training)"}
    (finding,) = compare("classifier", {BUILD: f"{BUILD}.eval()"}, dropped).findings
    assert "`eval()`" in finding.message


def test_another_initialisation_is_said_to_be_left_out(compare):
    report = compare("classifier", {BUILD: f"{BUILD}\nnn.init.zeros_(model.head.weight)"})
    assert "initialisation was not compared" in report.summary["alignments"][0]
