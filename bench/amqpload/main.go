// Amqpload measures an AMQP 0-9-1 server, alone or in turns with a peer.
//
//	go run ./amqpload -url URL [-peer URL] [-mode transient|persistent|quorum] [-size BYTES] [-run REGEX]
//
// Every scenario uses publisher confirms and manual acknowledgements, and fails
// unless each confirmed message arrives once. A ratio above 1 means that -url is
// ahead: more messages a second, or a lower p99 where the rate is fixed.
package main

import (
	"flag"
	"fmt"
	"math"
	"os"
	"regexp"
	"slices"
	"time"
)

type settings struct {
	mode   string
	size   int
	length time.Duration
}

func (r result) String() string {
	if r.rate > 0 {
		return fmt.Sprintf("%.0f msg/s", r.rate)
	}
	return fmt.Sprintf("p99 %v", r.p99.Round(10*time.Microsecond))
}

func (r result) over(peer result) float64 {
	if r.rate > 0 {
		return r.rate / peer.rate
	}
	return float64(peer.p99) / float64(r.p99)
}

func main() {
	var set settings
	url := flag.String("url", "", "server to measure")
	peer := flag.String("peer", "", "server to compare with")
	run := flag.String("run", "", "only the scenarios that match this regular expression")
	mean := flag.Float64("min-mean", 0, "fail if the geometric mean of the rate ratios is lower")
	each := flag.Float64("min-each", 0, "fail if any ratio is lower")
	flag.StringVar(&set.mode, "mode", "transient", "transient, persistent or quorum")
	flag.IntVar(&set.size, "size", minBody, "body size in bytes")
	flag.DurationVar(&set.length, "time", 3*time.Second, "how long publishers run")
	flag.Parse()
	match, err := regexp.Compile(*run)
	if err != nil || *url == "" || set.size < minBody ||
		!slices.Contains([]string{"transient", "persistent", "quorum"}, set.mode) {
		flag.Usage()
		os.Exit(2)
	}

	var ran, failed int
	var ratios, rates []float64 // latency ratios swing too widely to go into a mean
	for _, s := range scenarios {
		if !match.MatchString(s.name) {
			continue
		}
		ran++
		ours, err := attempt(s, *url, set)
		if err != nil {
			failed++
			fmt.Printf("%-24s failed: %.200v\n", s.name, err)
			continue
		}
		if *peer == "" {
			fmt.Printf("%-24s %16v\n", s.name, ours)
			continue
		}
		theirs, err := attempt(s, *peer, set)
		if err != nil {
			fmt.Printf("%-24s %16v   peer failed: %.200v\n", s.name, ours, err)
			continue
		}
		ratios = append(ratios, ours.over(theirs))
		if ours.rate > 0 {
			rates = append(rates, ours.over(theirs))
		}
		fmt.Printf("%-24s %16v   peer %16v   %6.2fx\n", s.name, ours, theirs, ours.over(theirs))
	}

	ok := ran > 0 && failed == 0
	fmt.Printf("%s, %d B: %d run, %d failed", set.mode, set.size, ran, failed)
	if *peer != "" {
		var logs, worst float64
		for _, r := range rates {
			logs += math.Log(r)
		}
		if len(ratios) > 0 {
			worst = slices.Min(ratios)
		}
		geometric := math.Exp(logs / float64(max(len(rates), 1)))
		if len(rates) > 0 {
			fmt.Printf(", mean %.2fx", geometric)
		}
		fmt.Printf(", worst %.2fx", worst)
		ok = ok && geometric >= *mean && worst >= *each
	}
	fmt.Println()
	if !ok {
		os.Exit(1)
	}
}
