//! A Redis server of one's own.

use std::{
    net::TcpListener,
    process::{Child, Command, Stdio},
};

use super::eventually;

pub fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

/// A server that keeps every write on disk, and is killed when dropped.
pub struct Redis {
    pub port: u16,
    folder: tempfile::TempDir,
    options: String,
    process: Option<Child>,
}

impl Redis {
    pub async fn start(options: &str) -> Self {
        let mut redis =
            Self { port: free_port(), folder: tempfile::tempdir().unwrap(), options: options.into(), process: None };
        redis.restart().await;
        redis
    }

    pub async fn sentinel() -> Self {
        Self::start("--sentinel").await
    }

    pub async fn cluster() -> Vec<Self> {
        let mut nodes = Vec::new();
        for _ in 0..3 {
            nodes.push(Self::start(&format!("--cluster-enabled yes --cluster-port {}", free_port())).await);
        }
        let addresses: Vec<_> = nodes.iter().map(|node| format!("127.0.0.1:{}", node.port)).collect();
        nodes[0].ask(&format!("--cluster create {} --cluster-yes", addresses.join(" ")));
        eventually("the cluster forms", async || {
            nodes.iter().all(|node| node.ask("cluster info").contains("cluster_state:ok"))
        })
        .await;
        nodes
    }

    pub fn kill(&mut self) {
        if let Some(mut process) = self.process.take() {
            process.kill().and_then(|()| process.wait()).unwrap();
        }
    }

    pub async fn restart(&mut self) {
        self.kill();
        let options =
            format!("--bind 127.0.0.1 --port {} --appendonly yes --appendfsync always {}", self.port, self.options);
        // A Sentinel needs a file to keep its state in.
        std::fs::write(self.folder.path().join("redis.conf"), "").unwrap();
        let server = Command::new("redis-server")
            .arg("redis.conf")
            .args(options.split_whitespace())
            .current_dir(self.folder.path())
            .stdout(Stdio::null())
            .spawn();
        self.process = Some(server.expect("redis-server is installed"));
        eventually("Redis answers", async || ["PONG", "NOAUTH"].iter().any(|word| self.ask("ping").contains(word)))
            .await;
    }

    pub fn signal(&self, signal: &str) {
        super::signal(self.process.as_ref().unwrap(), signal);
    }

    pub fn ask(&self, command: &str) -> String {
        let output = Command::new("redis-cli").args(["-p", &self.port.to_string()]).args(command.split(' ')).output();
        String::from_utf8_lossy(&output.expect("redis-cli is installed").stdout).into()
    }

    /// Runs a command for each line, with `redis-cli`'s quoting.
    pub fn run(&self, commands: &str) {
        let path = self.folder.path().join("commands");
        std::fs::write(&path, commands).unwrap();
        let input = std::fs::File::open(path).unwrap();
        let output = Command::new("redis-cli").args(["-p", &self.port.to_string()]).stdin(input).output().unwrap();
        assert!(!String::from_utf8_lossy(&output.stdout).contains("ERR"), "{output:?}");
    }

    /// Settings for it, under a prefix of their own.
    pub fn table(&self, prefix: &str) -> String {
        format!("[redis]\nurl = 'redis://127.0.0.1:{}'\nprefix = '{prefix}'\n", self.port)
    }
}

impl Drop for Redis {
    fn drop(&mut self) {
        self.kill();
    }
}
