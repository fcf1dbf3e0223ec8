"""What identifies a patient, and what only looks as if it did."""

import re

import numpy as np
import pydicom
import pytest

from medsearch_jax.data import DataOptions, describe, find_inputs, from_arrays, load
from medsearch_jax.errors import UserError


def count_divided_patients(data, patients):
    return len(set(zip(patients, data.split, strict=True))) - len(set(patients))


@pytest.fixture
def write_manifest(tmp_path, save):
    """Writes 40 images, and a manifest with one more column, whose cell is `form` of i // 4."""

    def write(header, form="P{}"):
        rows = [f"{save(f'{i}.png').name},{i // 4 % 2},{form.format(i // 4)}" for i in range(40)]
        (tmp_path / "m.csv").write_text("\n".join([f"image,label,{header}", *rows]))
        return tmp_path / "m.csv"

    return write


@pytest.mark.parametrize("header", ["SubjectID", "participant_id", "CaseID", "case", "pid", "Patient No.", "MRN"])
def test_usual_column_names_identify_patients(write_manifest, header):
    data = load(write_manifest(header, "{}"))
    assert count_divided_patients(data, np.arange(40) // 4) == 0
    assert f"Patients are identified by the column '{header}'" in describe(data.summary())


@pytest.mark.parametrize(("header", "form"), [("lesion_id", "{}"), ("StudyInstanceUID", "1.2.{}"), ("who", "HX-{}")])
def test_an_unused_repeated_identifier_needs_a_decision(write_manifest, header, form):
    path = write_manifest(header, form)
    with pytest.raises(UserError, match=f"--patient_column='{header}'.*--patient_column=none"):
        load(path)
    data = load(path, DataOptions(patient_column=header))
    assert len(set(data.groups)) == 10
    assert len(set(load(path, DataOptions(patient_column="none")).groups)) == 40
    assert load(path, reference_schema=data.schema).patient_source is None


@pytest.mark.parametrize(
    ("header", "form"), [("age", "05{}Y"), ("width", "{}"), ("class_id", "{}"), ("date", "2020-1-{}")]
)
def test_other_repeated_values_are_no_patients(write_manifest, header, form):
    data = load(write_manifest(header, form))
    assert data.summary()["patient_source"] is None
    assert "Patients are unknown" in describe(data.summary()) and "keeping patients" not in " ".join(data.notes)


@pytest.mark.parametrize(
    "form", ["patient{p:03}_frame{k}", "sub-{p}_ses-{k}", "Mass_P_{p:05}_{k}", "Image_{p:02}{side}", "v{p}_slice_{k}"]
)
def test_tokens_in_file_names_identify_patients(tmp_path, save, disc, form):
    for i in range(24):
        stem = form.format(p=i // 2, k=i % 2, side="LR"[i % 2])
        save(f"images/{stem}.png")
        save(f"masks/{stem}.png", disc())
    data = load(tmp_path)
    assert data.groups.tolist() == [i // 2 for i in range(24)]
    assert "token in the file paths" in data.patient_source


@pytest.mark.parametrize("form", ["{p:08}_{k:03}", "CNV-{p}-{k}", "C{p}P61ThinF_cell_{k}", "TCGA_19_{p}_{k}"])
def test_an_unknown_repeated_token_needs_a_decision(tmp_path, save, form):
    for i in range(24):
        save(f"{'ab'[i // 12]}/{form.format(p=i // 2, k=i % 2)}.png")
    with pytest.raises(UserError, match="12 values for 24 images") as error:
        load(tmp_path)
    pattern = re.search(r"--patient_pattern='(.*?)'", str(error.value))[1]
    assert load(tmp_path, DataOptions(patient_pattern=pattern)).groups.tolist() == [i // 2 for i in range(24)]
    with pytest.raises(UserError, match="does not match it"):
        load(tmp_path, DataOptions(patient_pattern="(b)/"))


@pytest.mark.parametrize("form", ["{c}/{i}", "{c}/{c} ({i})", "{c}/case{i}", "{c}/{i}_scan", "{c}/ID_{c}{i}_Z_1"])
def test_a_running_number_that_repeats_across_classes_is_no_patient(tmp_path, save, form):
    for i in range(24):
        save(form.format(c="ab"[i % 2], i=i // 2) + ".png")
    data = load(tmp_path)
    assert (data.patient_source, len(set(data.groups))) == (None, 24)


def test_numbered_directories_restart_in_each_class(tmp_path, save):
    for i in range(24):
        save(f"{'ab'[i // 12]}/{i % 12 // 2 + 1}/{i}.png")
    assert load(tmp_path).groups.tolist() == [i // 2 for i in range(24)]


@pytest.fixture
def save_dicom(tmp_path, rng):
    def write(name, **tags):
        file = pydicom.Dataset()
        file.update({"SOPClassUID": pydicom.uid.CTImageStorage, "Modality": "CT"} | tags)
        file.set_pixel_data(rng.integers(-1000, 300, (16, 16), np.int16), "MONOCHROME2", 16)
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        file.save_as(tmp_path / name, enforce_file_format=True)

    return write


@pytest.mark.parametrize(
    ("patient_id", "tag", "group_count"),
    [("P{}", "PatientID", 4), ("", "StudyInstanceUID", 8), ("hospital A", "StudyInstanceUID", 8)],
)
def test_dicom_study_replaces_a_placeholder_patient(tmp_path, save_dicom, patient_id, tag, group_count):
    for i in range(24):
        save_dicom(f"{'ab'[i // 12]}/{i}.dcm", PatientID=patient_id.format(i // 6), StudyInstanceUID=f"1.2.{i // 3}")
    data = load(tmp_path)
    assert len(set(data.groups)) == group_count and data.patient_source.startswith(f"DICOM's {tag}")


@pytest.mark.parametrize("has_manifest", [False, True])
def test_a_dicom_series_is_one_sample(tmp_path, save_dicom, has_manifest):
    for case, z in np.ndindex(6, 3):
        geometry = {"ImageOrientationPatient": [1, 0, 0, 0, 1, 0], "ImagePositionPatient": [0, 0, 2 * z]}
        tags = {"PatientID": f"P{case}", "SeriesInstanceUID": f"1.2.{case}", "PixelSpacing": [0.5, 0.5]}
        save_dicom(f"{'ab'[case % 2]}/series{case}/{z}.dcm", **geometry, **tags)
    (tmp_path / "m.txt").write_text("id,label\n" + "".join(f"series{case},{'ab'[case % 2]}\n" for case in range(6)))
    source = tmp_path / "m.txt" if has_manifest else tmp_path
    data = load(source)
    assert (data.summary()["samples"], len(data), data.schema.classes) == (6, 18, ("a", "b"))
    assert sorted(item.stem for item in find_inputs(source, data.schema)) == [f"series{case}" for case in range(6)]


def test_a_version_1_summary_is_described(noise):
    summary = from_arrays(noise(10, 8, 8), labels=np.arange(10) % 2).summary()
    for key in ("spacing", "patient_source", "ignored_files", "skipped_files"):
        del summary[key]
    assert "was not recorded" in describe(summary)
