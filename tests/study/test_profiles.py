import pytest
import timm
from click.testing import CliRunner

from hyperdn_lib.cli import main
from hyperdn_lib.study import profiles


def test_every_profile_is_valid():
    for name in profiles.PROFILES:
        config = profiles.load_profile(name)
        assert config.profile == name and timm.is_model(config.backbone) and timm.is_model(config.mixed_backbone)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_file_overrides_its_base_profile(encoding, tmp_path):
    (tmp_path / "mine.yml").write_text(
        "profile: laptop\r\nrate: 1e-3  # σ\r\nplus_rate: 1\r\n", encoding=encoding, newline=""
    )
    config = profiles.load_profile(str(tmp_path / "mine.yml"))
    assert (config.rate, config.plus_rate, config.labels) == (0.001, 1, profiles.load_profile("laptop").labels)


def test_quoted_numbers_are_parsed(tmp_path):
    (tmp_path / "mine.yml").write_text("rate: '1e-3'\npretrained: 'true'\nshots: ['1', 2]\nprior: '12'")
    config = profiles.load_profile(str(tmp_path / "mine.yml"))
    assert (config.rate, config.pretrained, config.shots, config.prior) == (0.001, True, [1, 2], "12")


def test_changed_profile_has_separate_output_directory():
    assert profiles.get_default_output_directory(profiles.load_profile("laptop", {"jobs": 1})).name == "laptop"
    assert (
        profiles.get_default_output_directory(profiles.load_profile("laptop", {"labels": 5})).name == "laptop-changed"
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--set", "epocs=3"], "'epocs' (did you mean 'epochs'?)"),
        (["--set", "epochs=many"], "'epochs' is 'many'"),
        (["--set", "epochs=2.5"], "'epochs' is 2.5"),
        (["--set", "jobs=0"], "or equal to 1, or input should be -1"),
        (["--set", "labels=true"], "'labels' is True"),
        (["--set", "rate=-1e-3"], "'rate' is -0.001"),
        (["--set", "test_sets=[kodak]"], "'test_sets'"),
        (["--set", "pool=kodak24"], "pool must be a training set"),
        (["--set", "test_sets=[bundled-test, bundled-train]"], "test_sets must not contain the training sets"),
        (["--set", "backbone=convnext_tine"], "'backbone'"),
        (["--set", "epochs"], "key=value"),
        (["--only", "42"], "no notebook 42"),
        (["--profile", "lapto"], "'lapto' is neither"),
    ],
)
def test_invalid_argument_fails_before_any_output(arguments, message, tmp_path):
    result = CliRunner().invoke(main, ["reproduce", "--out", str(tmp_path / "out"), *arguments])
    assert result.exit_code == 1 and message in result.output and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("text", "message"), [("epochs: 1\nepochs: 2", "duplicate"), ("- 1", "name: value"), ("a: [", "YAML")]
)
def test_malformed_file_raises(text, message, tmp_path):
    (tmp_path / "mine.yml").write_text(text)
    with pytest.raises(profiles.ProfileError, match=message):
        profiles.load_profile(str(tmp_path / "mine.yml"))


def test_changes_given_as_set_raises():
    with pytest.raises(profiles.ProfileError, match="with colons"):
        profiles.load_profile("quick", {"labels", 40})


@pytest.mark.parametrize("changes", [{"test_sets": ["kodak24"]}, {"main_test_set": "kodak24"}])
def test_one_test_set_parameter_implies_the_other(changes):
    config = profiles.load_profile("quick", changes)
    assert (config.main_test_set, config.test_sets) == ("kodak24", ["kodak24"])


@pytest.mark.parametrize(
    ("text", "expected"),
    [("head_labels: 300", 300), ("head_labels: null", None), ("head_labels: 300\nablation_labels: 40", 40)],
)
def test_head_labels_of_an_earlier_release_is_migrated(text, expected, tmp_path):
    (tmp_path / "old.yml").write_text(f"profile: laptop\n{text}\n")
    assert profiles.load_profile(str(tmp_path / "old.yml")).ablation_labels == expected


def test_authors_checkpoint_is_fine_tuned_without_their_files_only_on_request():
    changes = {"use_authors_files": False}
    assert "hyperdn-authors" in profiles.load_profile("laptop").shot_methods
    assert "hyperdn-authors" not in profiles.load_profile("laptop", changes).shot_methods
    methods = ["hyperdn", "hyperdn-authors"]
    assert profiles.load_profile("laptop", changes | {"shot_methods": methods}).shot_methods == methods
