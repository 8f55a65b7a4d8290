// Package conformance replays scenarios recorded from RabbitMQ against an AMQP 0-9-1 broker,
// through the official Go client. docs/conformance.md describes the format.
package conformance

import (
	"embed"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path"
	"regexp"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
)

//go:embed scenarios/*.txt
var recorded embed.FS

// Config says which broker trials run against, and how.
type Config struct {
	URL string
	// Dial opens a connection to the broker. Nil means TCP. With in-memory connections a trial
	// can run inside testing/synctest, where its waits take no time.
	Dial func(network, addr string) (net.Conn, error)
	// Timeout is how long a step waits for its expected result; it is abandoned after twice that.
	// Zero means five seconds.
	Timeout time.Duration
	// Record keeps the broker's results for Save instead of comparing them.
	Record bool
}

// A Trial is one run of a scenario, for one queue type.
type Trial struct {
	file      *file
	scenario  *scenario
	queueType string   // empty unless the scenario lists types
	results   []string // one per step, once recorded
}

// Name is FILE/SCENARIO, followed by /TYPE if the scenario lists queue types.
func (t *Trial) Name() string { return path.Join(t.file.name, t.scenario.name, t.queueType) }

// Recorded returns the project's own trials whose names match pattern.
func Recorded(pattern string) ([]*Trial, error) {
	dir, err := fs.Sub(recorded, "scenarios")
	if err != nil {
		return nil, err
	}
	return Load(dir, pattern)
}

// Load returns the trials in the .txt files of dir whose names match pattern.
func Load(dir fs.FS, pattern string) ([]*Trial, error) {
	filter, err := regexp.Compile(pattern)
	if err != nil {
		return nil, err
	}
	files, err := loadFiles(dir)
	if err != nil {
		return nil, err
	}
	var trials []*Trial
	for _, f := range files {
		for _, s := range f.scenarios {
			for _, queueType := range s.types {
				if t := (&Trial{file: f, scenario: s, queueType: queueType}); filter.MatchString(t.Name()) {
					trials = append(trials, t)
				}
			}
		}
	}
	if len(trials) == 0 {
		return nil, fmt.Errorf("no scenario matches %q", pattern)
	}
	return trials, nil
}

// Run plays the steps in order, and stops at the first that differs or has no usable answer.
// It deletes what the steps declared.
func (t *Trial) Run(cfg Config) error {
	uri, err := amqp.ParseURI(cfg.URL)
	if err != nil {
		return err
	}
	if cfg.Timeout == 0 {
		cfg.Timeout = 5 * time.Second
	}
	if cfg.Dial == nil {
		cfg.Dial = (&net.Dialer{Timeout: cfg.Timeout}).Dial
	}
	p := newPlayer(cfg, uri.Username, t.queueType)
	defer p.cleanUp()
	var results []string
	for _, s := range t.scenario.steps {
		want := s.want[t.queueType]
		got, err := p.play(s.text, want)
		if err != nil {
			got = "runner: " + err.Error()
		}
		if err != nil || (!cfg.Record && !matches(got, want)) {
			return fmt.Errorf("%s.txt:%d: %s\n  want: %s\n  got:  %s", t.file.name, s.line, s.text, want, got)
		}
		results = append(results, got)
	}
	if cfg.Record {
		t.results = results
	}
	return nil
}

// matches compares results. An error that is expected without a text matches any text.
func matches(got, want string) bool {
	return got == want || codePattern.FindString(got) == want && want != ""
}

var codePattern = regexp.MustCompile(`^(channel|connection)-error \d+`)

// Save writes the results of the trials that were recorded to their end back to their files in dir.
func Save(dir *os.Root, trials []*Trial) (err error) {
	changed := map[*file]bool{}
	for _, t := range trials {
		for i, result := range t.results {
			t.scenario.steps[i].want[t.queueType] = result
			changed[t.file] = true
		}
	}
	for f := range changed {
		err = errors.Join(err, dir.WriteFile(f.name+".txt", []byte(f.String()), 0o644))
	}
	return err
}
