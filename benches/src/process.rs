//! The other programs that suites run.

use std::{
    ffi::OsStr,
    fs,
    net::TcpStream,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

use crate::server::wait_until;

/// Builds a target of the library's package for release, and returns the folder that it is in.
pub fn build(arguments: &str) -> PathBuf {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let mut cargo = Command::new(env!("CARGO"));
    cargo
        .args(["build", "--release", "--quiet", "--target-dir", "target"])
        .args(arguments.split(' '));
    assert!(cargo.current_dir(&root).status().unwrap().success());
    root.join("target/release")
}

pub fn on_first_core(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new("taskset");
    command.args(["-c", "0"]).arg(program);
    command
}

/// A server on loopback, stopped when dropped.
pub struct Running(pub Child);

impl Running {
    pub fn start(command: &mut Command, port: u16) -> Self {
        let child = command.stdout(Stdio::null()).spawn();
        let running = Self(child.unwrap_or_else(|error| panic!("cannot run {command:?}: {error}")));
        wait_until("the server listens", || TcpStream::connect(("127.0.0.1", port)).is_ok());
        running
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }
}

/// A size from the process's status, such as `VmRSS`, in MiB.
pub fn mebibytes(pid: u32, field: &str) -> Option<f64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let line = status.lines().find(|line| line.starts_with(field))?;
    Some(line.split_whitespace().nth(1)?.parse::<f64>().ok()? / 1_024.0)
}
