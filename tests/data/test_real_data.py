import numpy as np
import pytest

from medsearch_jax.data import DataOptions, load
from medsearch_jax.data.formats.readers import read_image
from medsearch_jax.errors import UserError


def test_liver_leaks_by_slice_and_not_by_scan(shared_data):
    assert load(shared_data / "liver_ct/manifest.csv").near_copies == {"val": 32, "test": 80}
    assert load(shared_data / "liver_ct/by_scan.csv").near_copies == {"val": 0, "test": 0}


@pytest.mark.parametrize(("name", "groups"), [("lung_ct", 267), ("nih_cxr", 1681), ("dsb2018_as_published", 12)])
def test_different_patients_are_not_joined(shared_data, name, groups):
    assert len(set(load(shared_data / name).groups)) == groups


def test_a_renamed_patient_column_still_separates_patients(shared_data, tmp_path):
    header, *rows = (shared_data / "nih_cxr/manifest.csv").read_text().splitlines()[:400]
    (tmp_path / "m.csv").write_text("\n".join([header.replace("patient", "SubjectID"), *rows]))
    data = load(tmp_path / "m.csv", DataOptions(image_root=shared_data / "nih_cxr", split_column="none"))
    patients = [row.split(",")[1] for row in rows]
    assert len(set(zip(patients, data.split, strict=True))) == len(set(patients)) < len(rows)


def test_chase_needs_an_observer_and_keeps_both_eyes_together(shared_data):
    with pytest.raises(UserError, match=r"1stHO\.png' or --mask_pattern='\*_2ndHO"):
        load(shared_data / "chase_db1")
    data = load(shared_data / "chase_db1", DataOptions(mask_pattern="*_1stHO.png", image_size=64))
    assert data.groups.tolist() == [row // 2 for row in range(28)]


@pytest.mark.parametrize(
    ("name", "shape", "units", "low", "high"),
    [
        ("693_J2KR.dcm", (1, 512, 512, 1), "hounsfield", -3024, 1468),
        ("CT_small.dcm", (1, 128, 128, 1), "hounsfield", -896, 1167),
        ("JPEG-LL.dcm", (1, 1024, 256, 1), "relative", 0, 278),
        ("OBXXXX1A_rle.dcm", (1, 600, 800, 3), "", 0, 255),
        ("RG3_J2KI.dcm", (1, 1760, 1760, 1), "relative", 0, 1023),
        ("US1_J2KI.dcm", (1, 480, 640, 3), "", 0, 255),
        ("emri_small.dcm", (10, 64, 64, 1), "relative", 0, 467),
        ("anatomical.nii", (25, 41, 33, 1), "relative", -610, 30393),
        ("example4d.nii.gz", (24, 96, 128, 2), "relative", 0, 1162),
    ],
)
def test_formats(shared_data, name, shape, units, low, high):
    scan = read_image([str(shared_data / "formats" / name)])
    assert (scan.pixels.shape, scan.units, scan.pixels.min(), scan.pixels.max()) == (shape, units, low, high)


def test_encodings_of_one_image_agree_and_a_plan_is_refused(shared_data):
    first, *others = (read_image([str(path)]).pixels for path in (shared_data / "formats").glob("MR_small*"))
    assert len(others) == 3
    for other in others:
        np.testing.assert_array_equal(other, first, strict=True)
    with pytest.raises(UserError, match="no pixels"):
        read_image([str(shared_data / "formats/rtplan.dcm")])
