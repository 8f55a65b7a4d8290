// Bench measures warren and prints each figure beside its peer's from the same run, as Markdown.
//
//	go run . [-run REGEX] [-time 500ms] [-rounds 3] [-scale 1] [-alone] [-cpu] [-cpuprofile FILE]
//
// -run matches SUITE/ROW, as -list prints them. A figure is the median of several rounds in
// which the sides take turns. A ratio above 1 means that warren is ahead. A row fails unless
// every message arrives exactly once. The exit status is 1 if a row fails, but not if it only
// misses its target.
//
// A suite is one file that calls register from its init function.
package main

import (
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"regexp"
	"runtime"
	"runtime/pprof"
	"slices"
	"time"
)

type settings struct {
	length time.Duration
	rounds int
	scale  float64
	dir    string
	alone  bool
	cpu    bool
	peer   string
}

var allRows []row

// register adds a suite, which is printed as one table.
func register(suite string, rows ...row) {
	for _, r := range rows {
		r.suite = suite
		allRows = append(allRows, r)
	}
}

func main() {
	log.SetFlags(0)
	if err := run(); err != nil {
		log.Fatal("bench: ", err)
	}
}

func run() error {
	var set settings
	pattern := flag.String("run", "", "only the rows whose SUITE/ROW matches this regular expression")
	list := flag.Bool("list", false, "print the names of the rows and exit")
	profile := flag.String("cpuprofile", "", "write a CPU profile to this file; best with -alone")
	flag.DurationVar(&set.length, "time", 500*time.Millisecond, "how long publishers run in a round")
	flag.IntVar(&set.rounds, "rounds", 3, "rounds for each figure")
	flag.Float64Var(&set.scale, "scale", 1, "factor on the numbers of messages, queues and bindings; targets are for 1")
	flag.StringVar(&set.dir, "dir", os.TempDir(), "where durable rows keep their data; should be on a real disk")
	flag.BoolVar(&set.alone, "alone", false, "leave out the peers")
	flag.BoolVar(&set.cpu, "cpu", false, "count the process's CPU time instead of the clock's, which is steadier on a busy machine")
	flag.StringVar(&set.peer, "peer", "", "URL of an AMQP broker to run the AMQP rows against too")
	flag.Parse()
	if flag.NArg() > 0 || set.length <= 0 || set.rounds < 1 || !(set.scale > 0) {
		return errors.New("-time, -rounds and -scale must be positive, and there are no arguments; see -help")
	}
	rows, err := selectRows(*pattern)
	if err != nil {
		return err
	}
	if *list {
		for _, r := range rows {
			fmt.Println(r.path())
		}
		return nil
	}
	if *profile != "" {
		f, err := os.Create(*profile)
		if err != nil {
			return err
		}
		defer f.Close()
		if err := pprof.StartCPUProfile(f); err != nil {
			return err
		}
		defer pprof.StopCPUProfile()
	}
	fmt.Printf("%s %s/%s, %d cores; -time %v -rounds %d -scale %v -cpu=%v\n",
		runtime.Version(), runtime.GOOS, runtime.GOARCH, runtime.GOMAXPROCS(0), set.length, set.rounds, set.scale, set.cpu)
	return report(os.Stdout, rows, set)
}

func selectRows(pattern string) ([]row, error) {
	match, err := regexp.Compile(pattern)
	if err != nil {
		return nil, fmt.Errorf("-run: %w", err)
	}
	rows := slices.DeleteFunc(slices.Clone(allRows), func(r row) bool { return !match.MatchString(r.path()) })
	if len(rows) == 0 {
		return nil, fmt.Errorf("no row matches %q; see -list", pattern)
	}
	return rows, nil
}
