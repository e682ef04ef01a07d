//! The `weir` command, run as a process.

mod calendars;
mod gateways;
mod import;
mod logs;
mod on_call;
mod reports;
mod serve;

use std::{fs, process::Command};

use serde_json::Value;

struct Ran {
    ok: bool,
    out: String,
    err: String,
    dir: tempfile::TempDir,
}

/// Runs it in a new folder that holds `files`. The one named `-` is its standard input.
fn weir(line: &str, files: &[(&str, &[u8])]) -> Ran {
    let dir = tempfile::tempdir().unwrap();
    for (name, bytes) in [("-", &b""[..])].iter().chain(files) {
        fs::write(dir.path().join(name), bytes).unwrap();
    }
    let stdin = fs::File::open(dir.path().join("-")).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_weir"));
    let output = command.args(line.split(' ')).current_dir(&dir).stdin(stdin).output().unwrap();
    let [out, err] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    Ran { ok: output.status.success(), out, err, dir }
}

impl Ran {
    #[track_caller]
    fn json(&self) -> Value {
        assert!(self.ok, "{}", self.err);
        serde_json::from_str(&self.out).unwrap()
    }

    #[track_caller]
    fn says(&self, text: &str) -> &Self {
        assert!(self.ok && self.out.contains(text), "no {text:?} in:\n{}{}", self.out, self.err);
        self
    }

    #[track_caller]
    fn fails(&self, cause: &str) {
        assert!(!self.ok && self.out.is_empty() && self.err.contains(cause), "{}", self.err);
    }
}

/// A line of Common Log Format, `second` seconds into a day.
fn line(client: &str, second: u32, path: &str, status: u16) -> String {
    let time = format!("{:02}:{:02}:{:02}", second / 3_600, second / 60 % 60, second % 60);
    format!("{client} - - [01/Mar/2026:{time} +0000] \"GET {path} HTTP/1.1\" {status} 5\n")
}

fn burst(client: &str, second: u32, count: usize) -> String {
    line(client, second, "/", 200).repeat(count)
}

fn replay(policy: &str, log: impl AsRef<[u8]>, options: &str) -> Ran {
    weir(&format!("replay p log{options}"), &[("p", policy.as_bytes()), ("log", log.as_ref())])
}

#[test]
fn check_explains_a_policy_or_names_its_fault() {
    let sample = include_bytes!("../../../examples/policy.yaml");
    weir("check p", &[("p", sample)]).says("at most 100 in any 1m").says("ban of 1h");
    weir("check p", &[("p", b"rules:\n- name: a\n  limit: 1/s")]).fails("p: line 3, column 3");
    weir("check absent", &[]).fails("absent: cannot read");
    let ran = weir("check p", &[("p", br#"rules: [{"\e[2J": 1}]"#)]);
    assert!(!ran.ok && !ran.err.contains('\x1b'), "{}", ran.err);
}
