import torch
from torch import nn

from peer_tests.scripts.prepare_recipes import both_forms, check, loss_of, normed


@both_forms
def test_a_loop_with_the_added_line_trains_as_torch_does(moves):
    def script(model, optimizer):
        scheduler, results = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5), []
        for _ in range(3):
            for rows in (8, 5):
                (loss := loss_of(model, rows)).backward()
            results += [loss, nn.utils.clip_grad_norm_(model.parameters(), 0.5)]
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            model[3].weight.data.mul_(0.9)
        return results, model[1].running_mean.clone()

    check(script, moves, normed)
