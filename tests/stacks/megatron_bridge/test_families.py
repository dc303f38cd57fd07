import pytest

import bridged
import hub_models
import jobs


@pytest.mark.parametrize("name", hub_models.MODELS)
def test_bridge_exports_what_it_has_loaded(name, tmp_path):
    published = hub_models.write(hub_models.MODELS[name], tmp_path)
    jobs.assert_same_bits(bridged.run(bridged.Trainer.export, tmp_path, bridged.Parallel())[0], published)
