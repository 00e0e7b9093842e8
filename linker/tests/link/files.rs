//! Input files.

use relace_linker::InputFile;

#[test]
fn writing_into_a_file_is_noticed_and_replacing_it_does_no_harm() {
    let path = std::path::Path::new(env!("CARGO_TARGET_TMPDIR"))
        .join(format!("input-{}", std::process::id()));
    std::fs::write(&path, "one").unwrap();
    let first = InputFile::open(&path).unwrap();
    std::fs::remove_file(&path).unwrap();
    std::fs::write(&path, "other").unwrap();
    let second = InputFile::open(&path).unwrap();
    std::fs::write(&path, "yet another").unwrap();
    let results = [&first, &second].map(|it| it.ensure_unchanged().is_ok());
    std::fs::remove_file(&path).unwrap();
    assert_eq!((&*first, results), (&b"one"[..], [true, false]));
}
