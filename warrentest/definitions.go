package warrentest

import (
	"github.com/warren/warren/definitions"
)

// WithDefinitions loads a file of RabbitMQ definitions or Kubernetes manifests, and logs what
// it leaves out. Several are loaded in order. The file's users are added, but guest stays as
// it is, so that URL works. Use [Server.DeclareVhost] to reach the file's other vhosts.
func WithDefinitions(path string) Option {
	return func(s *settings) { s.definitions = append(s.definitions, path) }
}

func (s *Server) load(path string) {
	s.t.Helper()
	file, err := definitions.ReadFile(path)
	s.check(err)
	users := s.Users()
	guest, hasGuest := users.Get("guest")
	notes, err := file.Load(s.deadline(), s.Broker(), definitions.Config{Users: users})
	s.check(err)
	if hasGuest {
		s.check(users.Set(guest))
	}
	for _, note := range notes {
		s.t.Logf("warrentest: %s: %v", path, note)
	}
}
