//! The layers of the runtime: a module uses only those that `lib.rs` lists above it.

use std::fs;
use std::path::{Path, PathBuf};

fn files(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| files(&entry.unwrap().path())).collect(),
        Err(_) => vec![path.with_extension("rs")],
    }
}

fn first_word(text: &str) -> &str {
    text.split(|it: char| !it.is_alphanumeric() && it != '_').next().unwrap()
}

/// What `code` names at the root of the crate. It lies `depth` modules below that.
fn used_from_root(code: &str, depth: usize) -> Vec<&str> {
    // Docs may link upwards, and unit tests may start a runtime.
    let code = code.split("#[cfg(test)]").next().unwrap();
    let lines = code.lines().filter(|line| !line.trim_start().starts_with("//"));
    let roots = ["crate::".to_owned(), "super::".repeat(depth)];
    let paths = |line| roots.iter().flat_map(move |root| str::split(line, root.as_str()).skip(1));
    lines.flat_map(paths).map(first_word).collect()
}

#[test]
fn no_module_uses_one_that_is_listed_after_it() {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let root = fs::read_to_string(source.join("lib.rs")).unwrap();
    let declared =
        root.lines().filter_map(|line| line.trim_start_matches("pub ").strip_prefix("mod "));
    let layers: Vec<_> = declared.map(first_word).collect();
    assert!(layers.len() > 10, "{layers:?}");

    let mut violations = Vec::new();
    for (index, layer) in layers.iter().enumerate() {
        for file in files(&source.join(layer)) {
            let inside = file.strip_prefix(&source).unwrap();
            let depth = inside.iter().count() - usize::from(inside.ends_with("mod.rs"));
            let code = fs::read_to_string(&file).unwrap();
            // An exported macro names itself through `$crate`, and loom brings a module of its own.
            let is_allowed = |used: &&str| {
                layers[..=index].contains(used) || ["__select", "model"].contains(used)
            };
            let upward = used_from_root(&code, depth).into_iter().filter(|used| !is_allowed(used));
            violations.extend(upward.map(|used| format!("{} uses `{used}`", inside.display())));
        }
    }
    assert!(violations.is_empty(), "name the module, and only one listed above: {violations:#?}");
}

#[test]
fn the_check_sees_every_way_to_name_a_module() {
    let code = "use crate::io::X;\nsuper::super::fs::y();\nsuper::sibling();\n/// crate::doc\ncrate::{a, b}";
    assert_eq!(used_from_root(code, 2), ["io", "fs", ""]);
}

#[test]
fn the_files_that_a_contributor_is_sent_to_exist() {
    let repository = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let bases = ["", "runtime/src", "runtime/src/io/socket", "net/src/http/server"]
        .map(|base| repository.join(base));
    for page in ["docs/architecture.md", "CONTRIBUTING.md"] {
        let text = fs::read_to_string(repository.join(page)).unwrap();
        let quoted = text.split('`').skip(1).step_by(2).filter(|it| !it.contains(' '));
        let paths = Vec::from_iter(quoted.filter(|it| it.ends_with(".rs") || it.ends_with('/')));
        let is_missing = |path: &&&str| !bases.iter().any(|base| base.join(path).exists());
        assert!(paths.len() > 3, "{page}");
        assert_eq!(Vec::from_iter(paths.iter().filter(is_missing)), [&""; 0], "in {page}");
    }
}
