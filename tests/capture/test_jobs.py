"""Several steps over one state do what eager PyTorch does, in whatever order they are called."""

import enum

import pytest
import torch
import torch.nn.functional as F
from harness import assert_close, seeded
from torch import nn
from toy_jobs import Job, assert_runs_like_eager, export_for, rows

import trainhlo

EPOCHS = "evaluate:6 train:8 train:5 evaluate:6 train:8 evaluate:4 train:5"
UPDATES = "accumulate:8 accumulate:5 accumulate:8 apply evaluate:6 accumulate:5 apply apply accumulate:8 evaluate:6"
APPLY_FIRST = "apply accumulate:8 accumulate:8 apply accumulate:8 apply accumulate:8"
Phase = enum.Flag("Phase", ["TRAINING", "EVALUATING"])


class Dampened(Job):
    def make_optimizer(self, parameters):
        return torch.optim.SGD(parameters, lr=0.1, momentum=0.9, dampening=0.5)


class KeepsZeros(Job):
    def apply(self):
        self.optimizer.step()
        self.optimizer.zero_grad(set_to_none=False)


class AlreadyStepped(KeepsZeros):
    def __init__(self):
        super().__init__()
        self.accumulate(*rows(8))
        self.apply()


class Averages(Job):
    count = 0

    def accumulate(self, x, y):
        self.count += 1
        return super().accumulate(x, y)

    def apply(self):
        for weight in self.model.parameters():
            weight.grad /= self.count
        self.count = 0
        super().apply()


class AveragesIfAny(Averages):
    def apply(self):
        if self.count:
            for weight in self.model.parameters():
                weight.grad /= self.count
            Job.apply(self)
        self.count = 0


class ClipsByHand(Job):
    def apply(self):
        gradients = [each.grad for each in self.model.parameters() if each.grad is not None]
        norm = torch.stack([each.norm() for each in gradients]).norm()
        for each in gradients:
            each.mul_(1 / norm.clamp(min=1))
        super().apply()
        return norm


class Signed(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                if not self.state[weight]:
                    self.state[weight]["mean"] = torch.zeros_like(weight)
                weight.sub_(self.state[weight]["mean"].lerp_(weight.grad, 0.5).tanh() * group["lr"])


class OwnOptimizer(Job):
    def make_model(self):
        return nn.Sequential(*(nn.Linear(3, 3) for _ in range(6)), nn.Linear(3, 2))

    def make_optimizer(self, parameters):
        return Signed(parameters)


class Scheduled(Job):
    def __init__(self):
        super().__init__()
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 1, 0.5)

    def apply(self):
        super().apply()
        self.scheduler.step()


class Scaled(Job):
    def __init__(self):
        super().__init__()
        self.scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=2)

    def accumulate(self, x, y):
        self.model.train()
        self.scaler.scale(loss := F.mse_loss(self.model(x), y)).backward()
        return loss.detach()

    def apply(self):
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()


class TwoHeads(Job):
    def make_model(self):
        return nn.ModuleList([nn.Linear(3, 4), nn.Linear(4, 2), nn.Linear(4, 2)])

    def first(self, x, y, head=1):
        F.mse_loss(self.model[head](self.model[0](x)), y).backward()

    def second(self, x, y):
        self.first(x, y, 2)


class Meters(Job):
    total, seen, last = 0.0, 0, None

    def evaluate(self, x, y):
        self.last = super().evaluate(x, y)
        self.total += self.last.item() * len(x)
        self.seen += len(x)

    def mean(self):
        mean, self.total, self.seen = self.total / self.seen, 0.0, 0
        return mean

    def latest(self):
        return self.last * 2


class CachesByShape(Job):
    def __init__(self):
        super().__init__()
        self.ramps = {}

    def accumulate(self, x, y):
        if len(x) not in self.ramps:
            self.ramps[len(x)] = torch.linspace(0, 1, len(x))[:, None]
        return super().accumulate(x + self.ramps[len(x)], y)


class KnowsItsPhase(Job):
    phase = None

    def accumulate(self, x, y):
        assert self.phase is None or self.phase in Phase.TRAINING | Phase.EVALUATING
        self.phase = Phase.TRAINING
        return super().accumulate(x, y)

    def evaluate(self, x, y):
        self.phase = Phase.EVALUATING
        return super().evaluate(x, y)


class SkipsLargeLosses(Job):
    def train(self, x, y):
        self.optimizer.zero_grad()
        if (loss := self.accumulate(x, y)) < 1.3:
            self.optimizer.step()
        return loss


class Infers(Job):
    @torch.inference_mode()
    def evaluate(self, x, y):
        return super().evaluate(x, y)

    def rest(self):
        self.model.eval()


class Averaged(Job):
    def __init__(self):
        super().__init__()
        self.average = torch.optim.swa_utils.AveragedModel(self.model)

    @property
    def objects(self):
        return super().objects | {"average": self.average}

    def update(self):
        self.average.update_parameters(self.model)

    def evaluate(self, x, y):
        return F.mse_loss(self.average.eval()(x), y).detach()


class Adversarial(Job):
    def __init__(self):
        super().__init__()
        self.critic = nn.Linear(2, 1)
        self.critics = torch.optim.RMSprop(self.critic.parameters(), lr=0.01)

    @property
    def objects(self):
        return super().objects | {"critic": self.critic, "critics": self.critics}

    def judge(self, x, y):
        self.critic.requires_grad_(True).zero_grad()
        (self.critic(self.model(x).detach()) - self.critic(y)).tanh().mean().backward()
        self.critics.step()

    def fool(self, x, y):
        self.optimizer.zero_grad()
        (-self.critic.requires_grad_(False)(self.model(x)).tanh().mean()).backward()
        self.optimizer.step()


class KeepsTheBest(Job):
    def keep(self):
        self.best = {name: each.clone() for name, each in self.model.state_dict().items()}

    def go_back(self):
        self.model.load_state_dict(self.best)


CASES = {
    "epochs": (Job, EPOCHS),
    "updates": (Job, UPDATES),
    "apply first": (Job, APPLY_FIRST),
    "gradients that a whole step leaves": (Job, "train:8 accumulate:8 apply train:8 apply"),
    "a special first step": (Dampened, EPOCHS),
    "a special first update": (Dampened, UPDATES),
    "a special first step on two shapes": (Dampened, "train:5 train:8 train:5"),
    "zeroed gradients": (KeepsZeros, UPDATES),
    "zeroed gradients at export": (AlreadyStepped, APPLY_FIRST),
    "a mean over the micro-batches": (Averages, UPDATES),
    "a mean, if there is any": (AveragesIfAny, APPLY_FIRST),
    "a mean, asked for too early": (Averages, APPLY_FIRST),
    "clipping by hand": (ClipsByHand, UPDATES),
    "an optimizer of one's own": (OwnOptimizer, UPDATES),
    "a scheduler": (Scheduled, UPDATES),
    "a gradient scaler": (Scaled, "accumulate:8 accumulate:8 apply accumulate:8 apply accumulate:8 apply"),
    "two heads": (TwoHeads, "first:8 apply second:8 apply first:8 second:8 apply second:8"),
    "meters": (Meters, "latest evaluate:6 evaluate:4 latest train:8 mean evaluate:4 mean"),
    "a cache for each shape": (CachesByShape, EPOCHS),
    "an enum that each step sets": (KnowsItsPhase, EPOCHS),
    "inference mode, and a step that computes nothing": (Infers, f"rest {EPOCHS} rest train:8"),
    "an averaged model": (Averaged, "train:8 update evaluate:6 train:8 update train:8 evaluate:6 update evaluate:6"),
    "two optimizers in turn": (Adversarial, "judge:8 judge:8 fool:8 judge:8 fool:8 fool:8"),
    "the best weights so far": (KeepsTheBest, "go_back train:8 keep train:8 go_back evaluate:6 train:8"),
    "a branch": (SkipsLargeLosses, f"{EPOCHS} {EPOCHS}"),
    "one step": (Job, "train:8 train:8"),
}


@pytest.mark.parametrize(("make", "calls"), CASES.values(), ids=CASES)
def test_a_job_runs_like_eager(make, calls):
    assert_runs_like_eager(make, calls)


def test_tracing_alone_finds_the_gradients_behind_zeros():
    assert_runs_like_eager(AlreadyStepped, APPLY_FIRST, reference=False)


def test_a_step_may_be_listed_before_the_one_that_it_needs():
    assert trainhlo.verify(export_for(Meters(), "mean latest evaluate:6"))


def test_composites_and_metadata_are_in_each_program():
    options = {"composites": {torch.optim.AdamW: "my.adamw", nn.Linear: "my.linear"}, "export_node_metadata": True}
    job = assert_runs_like_eager(Job, UPDATES, **options)
    texts = {name: step.programs[0].mlir_module() for name, step in job.items()}
    assert "my.adamw" in texts["apply"] and "my.linear_backward" in texts["accumulate"]
    assert "toy_jobs.py" in texts["evaluate"] and "my.adamw" not in texts["evaluate"]


def test_the_state_is_found_from_all_steps():
    model, teacher = nn.Linear(3, 2), nn.Linear(3, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def learn(x, y):
        F.mse_loss(model(x), y).backward()

    def apply():
        optimizer.step()
        optimizer.zero_grad()

    job = trainhlo.export_steps({"learn": (learn, [rows(8)]), "apply": (apply, [()]), "ask": (teacher, [rows(8)[:1]])})
    assert {"model.weight", "model.weight.grad", "optimizer.param_groups.0.lr"} < job.initial_state.keys()
    assert_close(job["ask"].compile()(job.initial_state, rows(8)[0])[1], teacher(rows(8)[0]))


def test_only_steps_that_draw_move_the_key():
    class Dropping(Job):
        def make_model(self):
            return nn.Sequential(nn.Linear(3, 32), nn.Dropout(0.5), nn.Linear(32, 2))

    job = export_for(seeded(Dropping), "accumulate:8 accumulate:5 apply evaluate:6")
    trainhlo.verify(job)
    accumulate, _, evaluate = (step.compile() for step in job.values())
    state, first = accumulate(job.initial_state, *rows(8))
    key = state["rng"]
    state, _ = evaluate(state, *rows(6))
    assert state["rng"] is key and accumulate(state, *rows(8))[1] != first


def test_carried_state_and_options_apply_to_every_step():
    @trainhlo.composite("my.twice")
    def twice(x):
        return x * 2

    def add(total, x):
        return total + twice(x).sum()

    def read(total):
        return total, total.erf()

    steps = {"add": (add, [(torch.zeros(()), torch.ones(n)) for n in (2, 3)]), "read": (read, [(torch.zeros(()),)])}
    job = trainhlo.export_steps(steps, carry=1, lowerings={torch.ops.aten.erf.default: lambda x: -x}, reference=False)
    add_step, read_step = (step.compile(kernels={"my.twice": lambda x: x * 10}) for step in job.values())
    state, _ = add_step(job.initial_state, torch.ones(3))
    assert read_step(state)[1] == -30
    with pytest.raises(trainhlo.ArgumentError, match=r"no composite named 'my\.thrice'; it has my\.twice"):
        job["read"].compile(kernels={"my.thrice": abs})


class LeavesTheMode(Job):
    def accumulate(self, x, y):
        F.mse_loss(self.model(x), y).backward()


class KeepsAList(Job):
    def __init__(self):
        super().__init__()
        self.losses = []

    def evaluate(self, x, y):
        self.losses.append(super().evaluate(x, y))


class AlwaysFails(Job):
    def evaluate(self, x, y):
        return self.model(y)


class FailsLater(Job):
    def evaluate(self, x, y):
        return x.missing if self.optimizer.state else x


class KeepsAView(Job):
    def evaluate(self, x, y):
        earlier, self.best = getattr(self, "best", x[:2].T), self.model[3].weight.detach()
        return earlier.sum()


class SplitsTheBackward(Job):
    loss = None

    def evaluate(self, x, y):
        self.loss = F.mse_loss(self.model.train()(x), y)

    def train(self, x, y):
        self.loss.backward()
        self.apply()


class SwitchesByText(Job):
    phase = "plain"

    def train(self, x, y):
        return super().train(x * (2 if self.phase == "plain" else 3), y)

    def evaluate(self, x, y):
        self.phase = "other"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (LeavesTheMode, r"training \(True, then False\)\.\nCall model.train\(\) or model.eval\(\)"),
        (KeepsAList, r"test_jobs.py:\d+: the Python value losses changes from call to call"),
        (AlwaysFails, r"test_jobs.py:\d+: the step fails in eager PyTorch.*shapes cannot be multiplied"),
        (FailsLater, r"test_jobs.py:\d+: .*no attribute 'missing'"),
        (SwitchesByText, "phase"),
        (KeepsAView, r"test_jobs.py:\d+: two calls of the step compute different things"),
        (SplitsTheBackward, r"test_jobs.py:\d+: the step reads a tensor, which the previous call computed"),
    ],
)
def test_what_depends_on_the_order_outside_the_state_is_refused(make, message):
    with pytest.raises(trainhlo.ExportError, match=message):
        export_for(make(), "train:8 train:5 evaluate:6 evaluate:4")


def test_the_self_check_names_the_step():
    class TellsTracingApart(Job):
        def evaluate(self, x, y):
            return x.sum() * (1 if len(x) == 6 or type(x.sum()) is torch.Tensor else 2)

    with pytest.raises(trainhlo.ExportError, match="differs from eager PyTorch in call 2, which is of 'evaluate'"):
        export_for(TellsTracingApart(), "train:8 evaluate:6 evaluate:4")


@pytest.mark.parametrize(
    ("make_steps", "message"),
    [
        (lambda step: [step], "takes a dict"),
        (lambda step: {}, "one step or more"),
        (lambda step: {0: (step, [rows(8)])}, "use a string"),
        (lambda step: {"train": step}, "give its function and examples"),
        (lambda step: {"train": (step, [])}, r"or \[\(\)\] if it takes no arguments"),
        (lambda step: {"train": (step, rows(8))}, r"is float32\[8,3\], and not the arguments of a call"),
        (lambda step: {"train": (step, [rows(8)[:1]])}, "cannot be called with Example.*'y'"),
        (lambda step: {"train": (step, [rows(count) for count in range(200)])}, "128 programs, not 200"),
    ],
)
def test_wrong_arguments_say_what_to_write(make_steps, message):
    with pytest.raises(trainhlo.ExportError, match=message):
        trainhlo.export_steps(make_steps(Job().train))
