"""Scripts whose faults come late, and a way to run them on the stand-in GPU."""

import os
import re
import subprocess
import sys

from tests import standin
from tests.training.scripts import HEAD

REPORT = (
    "model.eval()\nprint(f'final {F.mse_loss(model(X.cuda()), Y.cuda()).item()} ')\n"  # in one piece, for two ranks
)
PARTS = (
    HEAD
    + """
AMP = "--amp" in sys.argv

class Growing(nn.Module):
    '''Its gain grows with every step, as a residual stream's does.'''
    def __init__(self, rate):
        super().__init__()
        self.rate, self.steps = rate, 0

    def forward(self, h):
        self.steps += self.training
        gain = self.rate**self.steps
        return (h * gain).float() / gain  # grows

class Energy(nn.Module):
    def forward(self, x):
        return (x * x).clamp(min=0).add(1).log()  # energy

class WithNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.energy, self.norm, self.rest = nn.Linear(16, 16), Energy(), nn.BatchNorm1d(16), Net()

    def forward(self, x):
        return self.rest(x.tanh() + 0.1 * self.norm(self.energy(self.first(x))))

class Rare(torch.utils.data.Dataset):
    '''From its `after`th load on, sample 77 is a thousand times as loud.'''
    def __init__(self, after):
        self.after = after

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        self.after -= 1
        return {"x": X[index] * (1000 if index == 77 and self.after < 0 else 1), "labels": Y[index]}
"""
)
LOOP = """
def train(model, data, epochs):
    optimizer, scaler = torch.optim.Adam(model.parameters(), 3e-3), torch.amp.GradScaler(enabled=AMP)
    for epoch in range(epochs):
        for batch in DataLoader(data, 16, shuffle=True):
            x, y = batch["x"].cuda(), batch["labels"].cuda()
            with torch.autocast("cuda", enabled=AMP):
                output = model(x)
                loss = F.mse_loss(output, y)
                MORE
            print("loss", loss.item())
            CHECK
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
"""
EXITS = "if not math.isfinite(loss.item()): sys.exit(5)"


def script(model, data="Rare(math.inf)", epochs=10, more="", check="", before=""):
    loop = LOOP.replace("MORE", more).replace("CHECK", check)
    return f"{PARTS}{loop}{before}\nmodel = {model}.cuda()\ntrain(model, {data}, {epochs})\n{REPORT}"


def on_the_cpu(source):
    """With torch's own CPU autocast, since neither gloo nor the compiler takes the stand-in's tensors."""
    source = source.replace('autocast("cuda"', 'autocast("cpu", torch.float16').replace("Scaler(", 'Scaler("cpu", ')
    return source.replace(".cuda()", "")


def run(folder, *words, watched=False, env=None):
    """`words` follow `python`."""
    amptune = [sys.executable, "-m", "amptune", "run", "--"] if watched else []
    env = standin.environment() if env is None else {**os.environ, **env}
    return subprocess.run([*amptune, sys.executable, *words], cwd=folder, env=env, capture_output=True, text=True)


def final(done):
    assert done.returncode == 0, done.stderr
    return float(re.findall(r"final (\S+)", done.stdout)[-1])
