//! A client that contends for a node. A real one would need a thread of its own, which a simulation
//! does not have.

use std::sync::Arc;

use annal_fs::{NodeId, Time};
use annal_server::Connection;
use annal_wire::{Change, Numbered, Step, ToClient, ToServer, Wanted, decode, encode};

pub(crate) struct Rival {
    connection: Arc<Connection>,
    node: NodeId,
    last_change: u64,
}

impl Rival {
    pub fn new(connection: Arc<Connection>, node: NodeId) -> Self {
        let rival = Self {
            connection,
            node,
            last_change: 0,
        };
        rival.ask();
        rival
    }

    fn send(&self, message: &ToServer) {
        self.connection.receive(&encode(message));
    }

    fn ask(&self) {
        let steps = vec![Step::Own(Wanted {
            nodes: vec![self.node],
            ..Wanted::default()
        })];
        self.send(&ToServer::Group {
            tag: self.last_change,
            owner: None,
            steps,
        });
    }

    pub fn step(&mut self) {
        self.send(&ToServer::Ping(0));
        while let Some(frame) = self.connection.next_frame(false) {
            if let Some(ToClient::Recall { id, .. }) = decode(&frame) {
                self.last_change += 1;
                let change = Change::Return(id);
                let numbered = Numbered {
                    number: self.last_change,
                    time: Time::default(),
                    owner: None,
                    program: None,
                    aside: None,
                    change,
                };
                self.send(&ToServer::Changes {
                    resumes: false,
                    sync: false,
                    changes: vec![numbered],
                });
                self.ask();
            }
        }
    }
}
