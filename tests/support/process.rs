//! The command as a process.

use std::{
    io::{BufRead, BufReader},
    net::SocketAddr,
    path::Path,
    process::{Child, Command, Stdio},
};

use understudy::testing::FakeProvider;

pub fn understudy(folder: &Path, arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_understudy"));
    command.args(arguments).current_dir(folder).env_remove("RUST_LOG");
    for name in ["HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY"] {
        command.env_remove(name).env_remove(name.to_lowercase());
    }
    command
}

/// A gateway process, which is killed when this is dropped.
pub struct Served(pub Child, pub SocketAddr);

impl Served {
    pub fn start(folder: &Path) -> Self {
        Self::by(&mut understudy(folder, &["serve"]))
    }

    pub fn by(command: &mut Command) -> Self {
        let mut child = command.stderr(Stdio::piped()).spawn().unwrap();
        let mut log = BufReader::new(child.stderr.take().unwrap()).lines().map(Result::unwrap);
        let address = log.find_map(|line| line.split_once("listening on http://")?.1.parse().ok());
        std::thread::spawn(move || log.count());
        Self(child, address.expect("the gateway listens"))
    }
}

#[cfg(unix)]
pub fn signal(process: &Child, signal: &str) {
    assert!(Command::new("sh").args(["-c", &format!("kill -{signal} {}", process.id())]).status().unwrap().success());
}

impl Drop for Served {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[cfg(target_os = "linux")]
impl Served {
    /// Kilobytes of `VmRSS` or `VmHWM`: what is resident, or the most that ever was.
    pub fn kilobytes(&self, field: &str) -> usize {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.0.id())).unwrap();
        status.split_once(field).and_then(|(_, rest)| rest.split_whitespace().nth(1)?.parse().ok()).unwrap()
    }

    pub fn descriptors(&self) -> usize {
        std::fs::read_dir(format!("/proc/{}/fd", self.0.id())).unwrap().count()
    }
}

/// A folder that holds these settings, with a port that the system picks. They may go on with `[server]`'s keys.
pub fn folder_with(settings: &str) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("understudy.toml"), format!("[server]\nlisten = '127.0.0.1:0'\n{settings}"))
        .unwrap();
    folder
}

/// A `[[provider]]` table that serves the route `chat`, with more `lines`.
pub fn provider(fake: &FakeProvider, lines: &str) -> String {
    format!("[[provider]]\nname = '{}'\nbase_url = '{}'\nmodels.chat = 'm'\n{lines}\n", fake.config().name, fake.url())
}
