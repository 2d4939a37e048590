"""A step also applies what another phase's loss left in the gradients.

A generator's loss passes through the critic, and fills its gradients too. They must be cleared
before the critic's own backward. A trunk that is shared by several heads is not reported.

Bad:

```python
import torch

generator, critic = torch.nn.Linear(2, 4), torch.nn.Linear(4, 1)
for_generator = torch.optim.SGD(generator.parameters(), 0.1)
for_critic = torch.optim.SGD(critic.parameters(), 0.1)
for _ in range(4):
    fake = generator(torch.randn(8, 2))
    critic(fake.detach()).mean().backward()
    for_critic.step()
    for_critic.zero_grad()
    for_generator.zero_grad()
    (-critic(fake)).mean().backward()
    for_generator.step()
```

Good:

```python
import torch

generator, critic = torch.nn.Linear(2, 4), torch.nn.Linear(4, 1)
for_generator = torch.optim.SGD(generator.parameters(), 0.1)
for_critic = torch.optim.SGD(critic.parameters(), 0.1)
for _ in range(4):
    fake = generator(torch.randn(8, 2))
    for_critic.zero_grad()
    critic(fake.detach()).mean().backward()
    for_critic.step()
    for_generator.zero_grad()
    (-critic(fake)).mean().backward()
    for_generator.step()
```
"""

from gradlint.core.findings import Severity
from gradlint.runtime.codes import RuntimeRule

RULE = RuntimeRule(
    "GL602",
    "foreign-gradient",
    Severity.WARNING,
    __doc__,
    impact="this model is also trained towards the other's goal",
    help="call this optimiser's `zero_grad` just before its own backward",
)
