//! Checks that each directory of `src/` imports only itself and the directories before it.

use std::{fs, path::Path};

const ORDER: [&str; 10] = [
    "util",
    "model",
    "algorithm",
    "key",
    "telemetry",
    "backend",
    "limiter",
    "response",
    "middleware",
    "policy",
];

/// Removes comment lines, and inline modules that are compiled only for tests. It relies on
/// rustfmt: a module closes at the indentation at which it opens.
fn strip_comments_and_tests(source: &str) -> String {
    let mut code = String::new();
    let mut is_test_item = false;
    let mut lines = source.lines().filter(|line| !line.trim_start().starts_with("//"));
    while let Some(line) = lines.next() {
        let text = line.trim_start();
        if is_test_item && text.contains("mod ") && text.ends_with('{') {
            let closing_line = format!("{}}}", &line[..line.len() - text.len()]);
            lines.find(|line| *line == closing_line);
        } else {
            code.extend([line.split_once(" // ").map_or(line, |(code, _)| code), "\n"]);
        }
        is_test_item = text.starts_with("#[cfg(test)]") || text.starts_with("#[cfg(all(test,");
    }
    code
}

/// The first segment of each `crate::` path, including each path of a `crate::{..}` group.
fn list_root_segments(code: &str) -> Vec<&str> {
    let mut paths = Vec::new();
    for path in code.split("crate::").skip(1) {
        if !path.starts_with('{') {
            paths.push(path);
            continue;
        }
        let mut depth = 0;
        for (offset, character) in path.char_indices() {
            depth += i32::from(character == '{') - i32::from(character == '}');
            if depth == 0 {
                break;
            }
            if depth == 1 && matches!(character, '{' | ',') {
                paths.push(path[offset + 1..].trim_start());
            }
        }
    }
    let is_delimiter = |character: char| !character.is_alphanumeric() && !"_*".contains(character);
    let segments = paths.into_iter().filter_map(|path| path.split(is_delimiter).next());
    segments.filter(|segment| !segment.is_empty()).collect()
}

fn collect_violations(path: &Path, allowed: &[&str], violations: &mut Vec<String>) {
    if path.file_stem().is_some_and(|stem| stem == "tests") {
        return;
    }
    if path.is_dir() {
        for entry in fs::read_dir(path).unwrap() {
            collect_violations(&entry.unwrap().path(), allowed, violations);
        }
    } else if path.extension().is_some_and(|extension| extension == "rs") {
        let code = strip_comments_and_tests(&fs::read_to_string(path).unwrap());
        for segment in list_root_segments(&code) {
            if !allowed.contains(&segment) {
                violations.push(format!("{}: crate::{segment}", path.display()));
            }
        }
    }
}

#[test]
fn directories_import_only_earlier_directories() {
    let source_directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let mut violations = Vec::new();
    for (index, directory) in ORDER.iter().enumerate() {
        let path = source_directory.join(directory);
        assert!(path.is_dir(), "{} is not a directory: update ORDER", path.display());
        collect_violations(&path, &ORDER[..=index], &mut violations);
    }
    assert!(
        violations.is_empty(),
        "these paths name a later directory or a re-export of the crate root: {violations:#?}"
    );
}

#[test]
fn scanner_reads_groups_and_skips_comments_and_tests() {
    let source = "use crate::{\n    key::{Key, Shape},\n    Quota,\n};\n/// crate::policy\n\
        #[cfg(test)]\nmod tests {\n    use crate::policy;\n}\nfn f(_: $crate::model::Op) {} // crate::api\n";
    assert_eq!(list_root_segments(&strip_comments_and_tests(source)), ["key", "Quota", "model"]);
}
